#include "daemon/ctl/control_client.h"

#include <grpc/grpc.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include "common/paths.h"
#include "common/posix.h"
#include "commpool/v1/allocator.grpc.pb.h"
#include "daemon/control/address.h"
#include "daemon/ctl/exit_status.h"

namespace commpool::daemon::ctl {
namespace {

using google::protobuf::Message;

std::shared_ptr<grpc::Channel> OpenChannel(const std::filesystem::path& socket) {
  // Never undone, or top would start gRPC and stop it at every refresh.
  [[maybe_unused]] static const bool kStarted = (grpc_init(), true);
  grpc::ChannelArguments arguments;
  // Or a new channel would inherit an old one's back-off, and miss a daemon that has come back.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(GrpcAddress(socket), grpc::InsecureChannelCredentials(),
                                   arguments);
}

Failure Unreachable(const std::filesystem::path& socket) {
  if (::access(socket.c_str(), W_OK) != 0 && errno == EACCES) {
    return Failure(Code::kPermissionDenied, "no permission to open ", socket.native(),
                   ": it is for operators. Try sudo.");
  }
  return Failure(Code::kUnavailable, "no daemon is listening at ", socket.native(),
                 ". Start commpoold, or name its directory with --dir or COMMPOOL_DIR.");
}

}  // namespace

Control::Control(const std::filesystem::path& dir, Duration timeout, std::stop_token stop)
    : socket_(ControlSocketPath(dir)),
      timeout_(timeout),
      stop_(std::move(stop)),
      channel_(OpenChannel(socket_)) {}

// The method of a FooRequest is Foo.
void Control::Invoke(const Message& request, Message& response) const {
  const std::string& type = request.GetDescriptor()->name();
  const std::string method =
      Cat("/", v1::Allocator::service_full_name(), "/", type.substr(0, type.rfind("Request")));
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + timeout_);
  const std::stop_callback cancel(stop_, [&context] { context.TryCancel(); });
  const auto call = grpc::TemplatedGenericStub<Message, Message>(channel_).PrepareUnaryCall(
      &context, method, request, &queue);
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  Check(status);
}

void Control::Watch(const v1::WatchEventsRequest& request, const std::function<void()>& started,
                    const std::function<bool(const v1::Event&)>& handle) const {
  v1::Allocator::Stub stub(channel_);
  grpc::ClientContext context;
  const auto stream = stub.WatchEvents(&context, request);
  stream->WaitForInitialMetadata();
  started();
  for (v1::Event event; stream->Read(&event);) {
    if (!handle(event)) return;  // The context's destructor cancels the call.
  }
  const grpc::Status status = stream->Finish();
  if (status.error_code() != grpc::UNAVAILABLE) Check(status);
  throw Failure(Code::kUnavailable, "the daemon at ", socket_.native(), " has gone away");
}

void Control::Check(const grpc::Status& status) const {
  switch (status.error_code()) {
    case grpc::OK:
      return;
    case grpc::NOT_FOUND:
      throw Refusal(Code::kNotFound, status.error_message());
    case grpc::INVALID_ARGUMENT:
    case grpc::FAILED_PRECONDITION:
    case grpc::RESOURCE_EXHAUSTED:
      throw Refusal(Code::kFailedPrecondition, status.error_message());
    case grpc::DEADLINE_EXCEEDED:
      throw Failure(Code::kTimeout, "the daemon at ", socket_.native(), " did not answer in ",
                    FormatDuration(timeout_), ". It may be stopped or hung.");
    case grpc::UNAVAILABLE:
      throw Unreachable(socket_);
    case grpc::UNIMPLEMENTED:
      throw Failure(Code::kUnsupported, "the daemon is older than this commpoolctl. Upgrade it.");
    default:
      if (!status.error_message().empty()) throw Failure(Code::kInternal, status.error_message());
      throw Failure(Code::kInternal, "the daemon answered with gRPC status ", status.error_code(),
                    ". Run commpoolctl doctor.");
  }
}

}  // namespace commpool::daemon::ctl
