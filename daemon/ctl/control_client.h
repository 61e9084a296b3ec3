// commpoolctl's calls to the daemon. Only control_client.cc includes gRPC, which is slow to
// compile.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <stop_token>

#include "commpool/v1/allocator.pb.h"
#include "daemon/base/units.h"

namespace commpool::daemon::ctl {

// Every call throws Refusal if the daemon says no, and Failure, saying what to do, if the daemon is
// missing or silent.
class Control {
 public:
  // `timeout` is the deadline of each call. A request on `stop` ends the call in progress.
  explicit Control(const std::filesystem::path& dir, Duration timeout = std::chrono::seconds(10),
                   std::stop_token stop = {});
  ~Control();

  // Each of these joins every page.
  v1::ListPoolsResponse List(v1::ListPoolsRequest request) const;
  v1::ListLeasesResponse List(v1::ListLeasesRequest request) const;
  v1::ListWaitersResponse List(v1::ListWaitersRequest request) const;
  v1::ListGroupsResponse List(v1::ListGroupsRequest request) const;
  v1::ListRegionsResponse List(v1::ListRegionsRequest request) const;
  v1::ListHistoryResponse List(v1::ListHistoryRequest request) const;
  v1::ListQuotasResponse List(v1::ListQuotasRequest request) const;
  v1::ListSharesResponse List(v1::ListSharesRequest request) const;

  v1::Daemon Call(const v1::GetDaemonRequest& request) const;
  v1::Lease Call(const v1::RevokeLeaseRequest& request) const;
  v1::Quota Call(const v1::SetQuotaRequest& request) const;
  v1::Share Call(const v1::CreateShareRequest& request) const;
  void Call(const v1::DrainPoolRequest& request) const;
  void Call(const v1::UndrainPoolRequest& request) const;
  void Call(const v1::DeleteQuotaRequest& request) const;
  void Call(const v1::DeleteShareRequest& request) const;

  // Calls `started` once no event can be missed, then `handle` until that returns false.
  void Watch(const v1::WatchEventsRequest& request, const std::function<void()>& started,
             const std::function<bool(const v1::Event&)>& handle) const;

 private:
  class Channel;
  std::unique_ptr<Channel> channel_;
};

}  // namespace commpool::daemon::ctl
