// The commands that only look: status, leases, waiters and watch.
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

int ShowLeases(const Options& options) {
  const Control control(options.dir);
  const auto leases = SelectLeases(control, PoolSelection(control, options.pools), options);
  std::cout << (options.json ? Json(leases) : Table(leases));
  return kDone;
}

int ShowWaiters(const Options& options) {
  const Control control(options.dir);
  const auto waiters = SelectWaiters(control, PoolSelection(control, options.pools), options);
  std::cout << (options.json ? Json(waiters) : Table(waiters));
  return kDone;
}

int WatchEvents(const Options& options) {
  const Control control(options.dir);
  const PoolSelection pools(control, options.pools);
  v1::WatchEventsRequest request;
  request.set_pool(pools.Filter());
  request.set_tenant(options.tenant);
  std::uint64_t printed = 0;
  control.Watch(
      request, [] { Complain("watching for events"); },
      [&](const v1::Event& event) {
        if (!pools.Has(event.lease().pool())) return true;
        if (!options.job.empty() && event.lease().job() != options.job) return true;
        std::cout << (options.json ? JsonLine(event) : Line(event)) << std::flush;
        return std::cout.good() && ++printed != options.count;
      });
  return kDone;
}

}  // namespace commpool::daemon::ctl
