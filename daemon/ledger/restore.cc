#include "daemon/ledger/restore.h"

#include <algorithm>
#include <utility>

#include "common/check.h"

namespace commpool::daemon {
namespace {

// The record is checked against torn writes, but anyone who can write it can write anything.
bool MakesSense(const SavedLease& saved) {
  const Lease& lease = saved.lease;
  const bool written = std::ranges::any_of(saved.holds, &SavedHold::first);
  const bool draining = lease.state == LeaseState::kDraining;
  const bool registered = lease.registration != Registration::kNone;
  if (lease.size > kMaxSize || (lease.size == 0 && !lease.is_room()) ||
      lease.is_room() != (lease.origin == Origin::kNone) || lease.state == LeaseState::kReleased ||
      (draining && !registered) || std::ranges::count(saved.holds, 0U, &SavedHold::count) > 0 ||
      std::ranges::count(saved.holds, true, &SavedHold::first) > 1) {
    return false;
  }
  if (!lease.named()) {
    const bool held = saved.holds.size() == 1 && written && saved.holds[0].count == 1;
    return (held || (draining && saved.holds.empty())) && lease.naming == Naming::kNone;
  }
  if (registered || lease.length > lease.size) return false;
  if (lease.naming == Naming::kNone) return !saved.holds.empty();
  return lease.state != LeaseState::kRevoked && (written || lease.held_by_ttl()) &&
         (!lease.draft() || (lease.traits().drafted && !lease.name.empty()));
}

// Nullopt if its pool is gone. Either way its id is never given out again.
std::optional<Lease> InThisLedger(LeaseId id, const SavedLease& saved, Context& context) {
  context.last_lease = std::max({context.last_lease, Number(id), Number(saved.lease.place)});
  const auto pool = std::ranges::find(context.pools, saved.pool,
                                      [](const Pool& each) { return each.spec().name; });
  if (pool == context.pools.end()) return std::nullopt;
  Lease lease = saved.lease;
  lease.id = id;
  lease.pool = PoolId{static_cast<std::size_t>(pool - context.pools.begin())};
  if (lease.holder) lease.holder->session = {};
  return lease;
}

}  // namespace

std::vector<LeaseId> RestoreTables(const Accounts& accounts, Context& context,
                                   SessionTable& sessions, LeaseTable& leases,
                                   RoomRequests& requests) {
  COMMPOOL_CHECK(leases.all().empty());
  context.last_lease = accounts.last_lease;
  std::map<std::uint64_t, SessionId> by_token;
  std::vector<SessionId> ghosts;
  std::vector<LeaseId> left_out;
  for (const auto& [id, saved] : accounts.leases) {
    std::optional<Lease> lease = InThisLedger(id, saved, context);
    if (!lease || !MakesSense(saved)) {
      left_out.push_back(id);
      continue;
    }
    std::vector<std::pair<SessionId, std::uint32_t>> holds;
    for (const SavedHold& hold : saved.holds) {
      const auto [entry, added] = by_token.try_emplace(hold.process.token);
      if (added) entry->second = sessions.Add(hold.process);
      if (hold.first) lease->holder = Holder{entry->second, hold.process.pid};
      holds.emplace_back(entry->second, hold.count);
    }
    const bool draining = lease->state == LeaseState::kDraining;
    if (draining && holds.empty()) {
      // Its holder dies a second time below, once its peers are back.
      const int pid = lease->holder ? lease->holder->pid : 0;
      lease->holder = Holder{ghosts.emplace_back(sessions.Add({pid, lease->tenant})), pid};
      holds.emplace_back(ghosts.back(), 1);
    }
    leases.Restore(*std::move(lease), holds);
    if (draining && !saved.holds.empty()) leases.Abandon(holds.front().first, id);
  }
  for (const auto& [id, saved] : accounts.line) {
    std::optional<Lease> waiter = InThisLedger(id, saved, context);
    if (waiter && waiter->holder && waiter->size <= kMaxSize)
      requests.KeepPlace({*std::move(waiter), saved.priority});
  }
  leases.EndLost();
  for (const SessionId ghost : ghosts) {
    leases.DropHolds(ghost, Cause::kHolderDied);
    sessions.Remove(ghost);
  }
  return left_out;
}

}  // namespace commpool::daemon
