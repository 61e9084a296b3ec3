#include "daemon/ctl/control_client.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "common/paths.h"
#include "common/posix.h"
#include "commpool/v1/allocator.grpc.pb.h"
#include "daemon/control/address.h"
#include "daemon/ctl/exit_status.h"

namespace commpool::daemon::ctl {
namespace {

using Stub = v1::Allocator::Stub;

template <typename Request, typename Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

// Small, because the daemon answers no trainer while it fills a page.
constexpr int kPageSize = 1000;

std::shared_ptr<grpc::Channel> Connect(const std::filesystem::path& socket) {
  grpc::ChannelArguments arguments;
  // Or a new channel would inherit an old one's back-off, and miss a daemon that has come back.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(GrpcAddress(socket), grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

class Control::Channel {
 public:
  Channel(const std::filesystem::path& dir, Duration timeout, std::stop_token stop)
      : socket_(ControlSocketPath(dir)),
        timeout_(timeout),
        stop_(std::move(stop)),
        stub_(Connect(socket_)) {}

  template <typename Request, typename Response>
  Response Call(Method<Request, Response> method, const Request& request) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout_);
    const std::stop_callback cancel(stop_, [&context] { context.TryCancel(); });
    Response response;
    Check((stub_.*method)(&context, request, &response));
    return response;
  }

  template <typename Request, typename Response>
  Response List(Method<Request, Response> method, Request request) {
    request.set_page_size(kPageSize);
    Response all;
    do {
      const Response page = Call(method, request);
      all.MergeFrom(page);
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    all.clear_next_page_token();
    return all;
  }

  void Watch(const v1::WatchEventsRequest& request, const std::function<void()>& started,
             const std::function<bool(const v1::Event&)>& handle) {
    grpc::ClientContext context;
    const auto stream = stub_.WatchEvents(&context, request);
    stream->WaitForInitialMetadata();
    started();
    for (v1::Event event; stream->Read(&event);) {
      if (!handle(event)) return;  // The context's destructor cancels the call.
    }
    const grpc::Status status = stream->Finish();
    if (status.error_code() != grpc::UNAVAILABLE) Check(status);
    throw Failure(Code::kUnavailable, "the daemon at ", socket_.native(), " has gone away");
  }

 private:
  void Check(const grpc::Status& status) const {
    switch (status.error_code()) {
      case grpc::OK:
        return;
      case grpc::NOT_FOUND:
        throw Refusal(Code::kNotFound, status.error_message());
      case grpc::INVALID_ARGUMENT:
      case grpc::FAILED_PRECONDITION:
      case grpc::RESOURCE_EXHAUSTED:
        throw Refusal(Code::kFailedPrecondition, status.error_message());
      case grpc::UNIMPLEMENTED:
        throw Refusal(Code::kUnsupported, "the daemon at ", socket_.native(),
                      " is too old for this command. Restart it after an upgrade.");
      case grpc::DEADLINE_EXCEEDED:
        throw Failure(Code::kTimeout, "the daemon at ", socket_.native(), " did not answer in ",
                      FormatDuration(timeout_), ". It may be stopped or hung.");
      case grpc::UNAVAILABLE:
        throw Unreachable();
      default:
        throw Failure(Code::kInternal, status.error_message());
    }
  }

  Failure Unreachable() const {
    if (::access(socket_.c_str(), W_OK) != 0 && errno == EACCES) {
      return Failure(Code::kPermissionDenied, "no permission to open ", socket_.native(),
                     ": it is for operators. Try sudo.");
    }
    return Failure(Code::kUnavailable, "no daemon is listening at ", socket_.native(),
                   ". Start commpoold, or name its directory with --dir or COMMPOOL_DIR.");
  }

  std::filesystem::path socket_;
  Duration timeout_;
  std::stop_token stop_;
  Stub stub_;
};

Control::Control(const std::filesystem::path& dir, Duration timeout, std::stop_token stop)
    : channel_(std::make_unique<Channel>(dir, timeout, std::move(stop))) {}

Control::~Control() = default;

v1::ListPoolsResponse Control::List(v1::ListPoolsRequest request) const {
  return channel_->List(&Stub::ListPools, std::move(request));
}

v1::ListLeasesResponse Control::List(v1::ListLeasesRequest request) const {
  return channel_->List(&Stub::ListLeases, std::move(request));
}

v1::ListWaitersResponse Control::List(v1::ListWaitersRequest request) const {
  return channel_->List(&Stub::ListWaiters, std::move(request));
}

v1::ListGroupsResponse Control::List(v1::ListGroupsRequest request) const {
  return channel_->List(&Stub::ListGroups, std::move(request));
}

v1::ListRegionsResponse Control::List(v1::ListRegionsRequest request) const {
  return channel_->List(&Stub::ListRegions, std::move(request));
}

v1::ListQuotasResponse Control::List(v1::ListQuotasRequest request) const {
  return channel_->List(&Stub::ListQuotas, std::move(request));
}

v1::ListHistoryResponse Control::List(v1::ListHistoryRequest request) const {
  return channel_->List(&Stub::ListHistory, std::move(request));
}

v1::ListSharesResponse Control::List(v1::ListSharesRequest request) const {
  return channel_->List(&Stub::ListShares, std::move(request));
}

v1::Daemon Control::Call(const v1::GetDaemonRequest& request) const {
  return channel_->Call(&Stub::GetDaemon, request);
}

v1::Lease Control::Call(const v1::RevokeLeaseRequest& request) const {
  return channel_->Call(&Stub::RevokeLease, request);
}

v1::Quota Control::Call(const v1::SetQuotaRequest& request) const {
  return channel_->Call(&Stub::SetQuota, request);
}

v1::Share Control::Call(const v1::CreateShareRequest& request) const {
  return channel_->Call(&Stub::CreateShare, request);
}

void Control::Call(const v1::DrainPoolRequest& request) const {
  channel_->Call(&Stub::DrainPool, request);
}

void Control::Call(const v1::UndrainPoolRequest& request) const {
  channel_->Call(&Stub::UndrainPool, request);
}

void Control::Call(const v1::DeleteQuotaRequest& request) const {
  channel_->Call(&Stub::DeleteQuota, request);
}

void Control::Call(const v1::DeleteShareRequest& request) const {
  channel_->Call(&Stub::DeleteShare, request);
}

void Control::Watch(const v1::WatchEventsRequest& request, const std::function<void()>& started,
                    const std::function<bool(const v1::Event&)>& handle) const {
  channel_->Watch(request, started, handle);
}

}  // namespace commpool::daemon::ctl
