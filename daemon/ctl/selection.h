// Turns the pools and filters that were typed into what the daemon has.
#pragma once

#include <string>
#include <vector>

#include "daemon/ctl/control_client.h"
#include "daemon/ctl/options.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {

class PoolSelection {
 public:
  // Each of `names` is "host", "gpu" for every GPU, or enough of a UUID to tell one GPU from the
  // others, in any case. None means every pool. Throws Refusal, listing the pools, for any other.
  PoolSelection(const v1::ListPoolsResponse& all, const std::vector<std::string>& names);
  PoolSelection(const Control& control, const std::vector<std::string>& names)
      : PoolSelection(control.List(v1::ListPoolsRequest()), names) {}

  // As they were when the selection was made.
  const v1::ListPoolsResponse& pools() const { return pools_; }

  bool Has(const std::string& pool) const;

  // For a request's `pool`, which can name only one. Narrow() does the rest.
  std::string Filter() const { return pools_.pools_size() == 1 ? pools_.pools(0).name() : ""; }

  // Drops the items of other pools from each list in `message`, however deep.
  void Narrow(google::protobuf::Message& message) const;

 private:
  v1::ListPoolsResponse pools_;
};

// Sets those filters of `options` that the request has.
template <typename Request>
Request Filtered(Request request, const PoolSelection& pools, const Options& options) {
  if constexpr (requires { request.pool(); }) request.set_pool(pools.Filter());
  if constexpr (requires { request.tenant(); }) request.set_tenant(options.tenant);
  if constexpr (requires { request.job(); }) request.set_job(options.job);
  if constexpr (requires { request.pid(); }) request.set_pid(options.pid);
  if constexpr (requires { request.kind(); }) {
    request.set_kind(FromWord<v1::LeaseKind>(options.kind));
    request.set_state(FromWord<v1::LeaseState>(options.state));
  }
  return request;
}

// What a List call finds with those filters.
template <typename Request>
auto Select(const Control& control, const Options& options, Request request = {}) {
  const PoolSelection pools(control, options.pools);
  auto response = control.List(Filtered(std::move(request), pools, options));
  pools.Narrow(response);
  return response;
}

}  // namespace commpool::daemon::ctl
