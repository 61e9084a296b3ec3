// Turns the pools and filters that were typed into what the daemon has.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "daemon/ctl/control_client.h"
#include "daemon/ctl/options.h"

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

  template <typename Message>
  void Narrow(google::protobuf::RepeatedPtrField<Message>& all) const {
    const auto outside = [this](const Message& message) { return !Has(message.pool()); };
    all.erase(std::remove_if(all.begin(), all.end(), outside), all.end());
  }

 private:
  v1::ListPoolsResponse pools_;
};

// Each applies those filters of `options` that its List call has.
v1::ListLeasesResponse SelectLeases(const Control& control, const PoolSelection& pools,
                                    const Options& options);
v1::ListWaitersResponse SelectWaiters(const Control& control, const PoolSelection& pools,
                                      const Options& options);
v1::ListQuotasResponse SelectQuotas(const Control& control, const PoolSelection& pools,
                                    const Options& options);

}  // namespace commpool::daemon::ctl
