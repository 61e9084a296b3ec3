#include "daemon/ctl/control_client.h"

#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "common/paths.h"
#include "common/posix.h"
#include "commpool/v1/allocator.grpc.pb.h"
#include "daemon/control/address.h"
#include "daemon/units.h"

namespace commpool::daemon {
namespace {

constexpr std::chrono::seconds kDeadline(10);
// Small, because the daemon answers no trainer while it fills a page.
constexpr int kPageSize = 1000;

class Client {
 public:
  using Stub = v1::Allocator::Stub;

  explicit Client(const std::filesystem::path& dir)
      : socket_(ControlSocketPath(dir)),
        stub_(grpc::CreateChannel(GrpcAddress(socket_), grpc::InsecureChannelCredentials())) {}

  template <typename Request, typename Response>
  Response Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kDeadline);
    Response response;
    const grpc::Status status = (stub_.*method)(&context, request, &response);
    if (!status.ok()) throw Explain(status);
    return response;
  }

 private:
  Failure Explain(const grpc::Status& status) const {
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
      return Failure(Code::kTimeout, "the daemon at ", socket_.native(), " did not answer in ",
                     FormatDuration(kDeadline), ". It may be stopped or hung.");
    }
    if (status.error_code() != grpc::UNAVAILABLE) {
      return Failure(Code::kInternal, status.error_message());
    }
    if (::access(socket_.c_str(), W_OK) != 0 && errno == EACCES) {
      return Failure(Code::kPermissionDenied, "no permission to open ", socket_.native(),
                     ": it is for the daemon's own user, and root");
    }
    return Failure(Code::kUnavailable, "no daemon is listening at ", socket_.native(),
                   ". Start commpoold, or name its directory with --dir or COMMPOOL_DIR.");
  }

  std::filesystem::path socket_;
  Stub stub_;
};

}  // namespace

v1::ListPoolsResponse FetchPools(const std::filesystem::path& dir) {
  return Client(dir).Call(&Client::Stub::ListPools, v1::ListPoolsRequest());
}

v1::ListLeasesResponse FetchLeases(const std::filesystem::path& dir, const std::string& pool) {
  Client client(dir);
  v1::ListLeasesRequest request;
  request.set_pool(pool);
  request.set_page_size(kPageSize);
  v1::ListLeasesResponse all;
  do {
    const v1::ListLeasesResponse page = client.Call(&Client::Stub::ListLeases, request);
    all.mutable_leases()->MergeFrom(page.leases());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

}  // namespace commpool::daemon
