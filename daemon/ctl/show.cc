// The commands that only look: status, the lists, and watch.
#include <iostream>

#include "daemon/ctl/commands.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/selection.h"

namespace commpool::daemon::ctl {

int ShowStatus(const Options& options) {
  const Snapshot snapshot = TakeSnapshot(options.dir, options.pools);
  std::cout << (options.json ? StatusJson(snapshot) : Table(snapshot));
  return kDone;
}

template <typename Request>
int Show(const Options& options) {
  const auto response = Select<Request>(Control(options.dir), options);
  std::cout << (options.json ? Json(response) : Table(response));
  return kDone;
}

int ShowLeases(const Options& options) { return Show<v1::ListLeasesRequest>(options); }
int ShowWaiters(const Options& options) { return Show<v1::ListWaitersRequest>(options); }
int ListQuotas(const Options& options) { return Show<v1::ListQuotasRequest>(options); }
int ListShares(const Options& options) { return Show<v1::ListSharesRequest>(options); }

int WatchEvents(const Options& options) {
  const Control control(options.dir);
  const PoolSelection pools(control, options.pools);
  std::uint64_t printed = 0;
  control.Watch(
      Filtered(v1::WatchEventsRequest(), pools, options), [] { Complain("watching for events"); },
      [&](const v1::Event& event) {
        if (!pools.Has(event.lease().pool())) return true;
        if (!options.job.empty() && event.lease().job() != options.job) return true;
        std::cout << (options.json ? JsonLine(event) : Line(event)) << std::flush;
        return std::cout.good() && ++printed != options.count;
      });
  return kDone;
}

}  // namespace commpool::daemon::ctl
