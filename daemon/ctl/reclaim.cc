// The commands that ask for memory back: revoke and drain.
#include <iostream>
#include <set>
#include <thread>

#include "daemon/ctl/commands.h"
#include "daemon/ctl/exit_status.h"
#include "daemon/ctl/json.h"
#include "daemon/ctl/report.h"
#include "daemon/ctl/selection.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPollPeriod(100);

// Idle slabs count: whoever drains a GPU wants its memory free, not about to be.
bool AllEmpty(const v1::ListPoolsResponse& pools) {
  return std::ranges::all_of(pools.pools(), [](const v1::Pool& pool) {
    return pool.lease_count() == 0 && pool.idle_bytes() == 0;
  });
}

bool WaitUntilEmpty(const Control& control, const std::vector<std::string>& pools, Duration limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  while (!AllEmpty(PoolSelection(control, pools).pools())) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_until(std::min(deadline, Clock::now() + kPollPeriod));
  }
  return true;
}

}  // namespace

int Revoke(const Options& options) {
  const Control control(options.dir);
  std::set<std::uint64_t> ids(options.ids.begin(), options.ids.end());
  const bool by_filter = ids.empty();
  if (by_filter) {
    const auto matches = Select<v1::ListLeasesRequest>(control, options);
    for (const v1::Lease& lease : matches.leases()) ids.insert(lease.id());
  }

  int status = kDone;
  v1::ListLeasesResponse revoked;
  for (const std::uint64_t id : ids) {
    v1::RevokeLeaseRequest request;
    request.set_id(id);
    try {
      revoked.mutable_leases()->Add(control.Call(request));
    } catch (const Refusal& refusal) {
      // A match that has ended since, or is draining, has no holder left to ask.
      if (by_filter) continue;
      Complain(refusal.what());
      status = kRefused;
    }
  }
  if (options.json) {
    std::cout << Json(revoked);
  } else if (status == kDone || !revoked.leases().empty()) {
    std::cout << Table(revoked);
  }
  return status;
}

int Drain(const Options& options) {
  const Control control(options.dir);
  const PoolSelection selection(control, options.pools);
  for (const v1::Pool& pool : selection.pools().pools()) {
    if (options.undo) {
      v1::UndrainPoolRequest request;
      request.set_pool(pool.name());
      control.Call(request);
    } else {
      v1::DrainPoolRequest request;
      request.set_pool(pool.name());
      request.set_revoke(options.revoke);
      control.Call(request);
    }
  }
  const bool done =
      options.wait.empty() || WaitUntilEmpty(control, options.pools, ParseDuration(options.wait));

  const Snapshot snapshot = TakeSnapshot(options.dir, options.pools);
  std::cout << (options.json ? StatusJson(snapshot) : Table(snapshot)) << std::flush;
  if (done || AllEmpty(snapshot.pools)) return kDone;
  Complain(Cat(Count(snapshot.leases.leases_size(), "lease"), " still held after ", options.wait,
               ". The drain goes on: wait again, ",
               options.revoke ? "" : "ask the holders with --revoke, ",
               "end their processes, or stop it with --undo."));
  return kStillHeld;
}

}  // namespace commpool::daemon::ctl
