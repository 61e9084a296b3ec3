// From one daemon's ledger to the next one's.
#include <algorithm>

#include "daemon/ledger/ledger.h"

namespace commpool::daemon {
namespace {

// The record is checked against torn writes, but anyone who can write it can write anything.
bool MakesSense(const SavedLease& saved) {
  const Lease& lease = saved.lease;
  const bool is_claim = lease.kind == Kind::kClaim;
  const bool written = std::ranges::any_of(saved.holds, &SavedHold::first);
  if (lease.size > kMaxSize || (lease.size == 0 && !is_claim) ||
      is_claim != (lease.origin == Origin::kNone) || lease.state == LeaseState::kReleased ||
      (lease.state == LeaseState::kRevoked && (lease.linked || lease.published)) ||
      std::ranges::count(saved.holds, 0U, &SavedHold::count) > 0 ||
      std::ranges::count(saved.holds, true, &SavedHold::first) > 1) {
    return false;
  }
  const bool draining = lease.state == LeaseState::kDraining;
  if (draining && lease.registration == Registration::kNone) return false;
  if (!lease.named()) {
    const bool held = saved.holds.size() == 1 && written && saved.holds[0].count == 1;
    return (held || (draining && saved.holds.empty())) && !lease.linked && !lease.published;
  }
  return lease.registration == Registration::kNone && lease.length <= lease.size &&
         (lease.held_by_ttl() || (lease.linked ? written : !saved.holds.empty()));
}

}  // namespace

SavedLease Ledger::Save(const Lease& lease) const {
  SavedLease saved{lease, pool(lease.pool).spec().name};
  for (const Hold& hold : lease.holds) {
    saved.holds.push_back({sessions_.at(hold.session).process, hold.count,
                           lease.holder && lease.holder->session == hold.session});
  }
  return saved;
}

std::optional<SavedLease> Ledger::SavePlace(LeaseId request) const {
  const auto kept = queue_.kept().find(request);
  if (kept != queue_.kept().end()) return Save(kept->second);
  if (!queue_.Contains(request) || queue_.Missing(request) > 0) return std::nullopt;
  SavedLease saved = Save(requests_.at(request));
  saved.lease.place = queue_.PlaceOf(request);
  return saved;
}

std::vector<SavedLease> Ledger::SaveLine() const {
  std::vector<SavedLease> line;
  for (const LeaseId id : recorded_places_) {
    if (std::optional<SavedLease> saved = SavePlace(id)) line.push_back(std::move(*saved));
  }
  return line;
}

std::vector<LeaseId> Ledger::Restore(const Accounts& accounts) {
  policy_.live = accounts.rules;
  last_lease_ = accounts.last_lease;
  std::map<std::uint64_t, SessionId> by_token;
  std::vector<SessionId> ghosts;
  std::vector<LeaseId> left_out;
  std::vector<LeaseId> lost;
  const auto pool_of = [&](const SavedLease& saved) {
    last_lease_ = std::max({last_lease_, Number(saved.lease.id), Number(saved.lease.place)});
    return std::ranges::find(pools_, saved.pool, [](const Pool& each) { return each.spec().name; });
  };
  for (const auto& [id, saved] : accounts.leases) {
    last_lease_ = std::max(last_lease_, Number(id));
    const auto pool = pool_of(saved);
    if (pool == pools_.end() || !MakesSense(saved)) {
      left_out.push_back(id);
      continue;
    }
    Lease& lease = leases_[id] = saved.lease;
    lease.id = id;
    lease.pool = PoolId{static_cast<std::size_t>(pool - pools_.begin())};
    lease.slab = SlabId{Number(id)};
    lease.holds.clear();
    lease.tainted = true;
    if (lease.holder) lease.holder->session = {};
    if (lease.linked) Link(lease);
    // The door of a hand-off did not survive, so its writer publishes it again.
    if (lease.kind == Kind::kHandoff) lease.published = false;

    std::vector<std::pair<SessionId, std::uint32_t>> holds;
    for (const SavedHold& hold : saved.holds) {
      const auto [entry, added] = by_token.try_emplace(hold.process.token);
      if (added) entry->second = AddSession(hold.process);
      if (hold.first) lease.holder = Holder{entry->second, hold.process.pid};
      holds.emplace_back(entry->second, hold.count);
    }
    const bool draining = lease.state == LeaseState::kDraining;
    if (draining && holds.empty()) {
      // Its holder dies a second time below, once its peers are back.
      const int pid = lease.holder ? lease.holder->pid : 0;
      lease.holder = Holder{ghosts.emplace_back(AddSession({pid, lease.tenant})), pid};
      holds.emplace_back(ghosts.back(), 1);
    }
    if (lease.state != LeaseState::kRevoked) lease.state = LeaseState::kActive;
    for (const auto& [session, count] : holds) AddHold(lease, session, count);

    pool->Restore(lease);
    tenants_.Add(lease.tenant, Tenants::UseOf(lease));
    if (lease.registration != Registration::kNone) drains_.Registered(lease);
    if (draining && !saved.holds.empty()) Abandon(lease.holder->session, id);
    if (lease.held_by_ttl()) lease_deadlines_.Set(id, now_ + lease.ttl);
    if (lease.holds.empty() && !lease.has_slab) lost.push_back(id);
  }
  places_kept_until_ = now_ + kPlacesKeptFor;
  for (const auto& [id, saved] : accounts.line) {
    const auto pool = pool_of(saved);
    if (pool == pools_.end() || !saved.lease.holder || saved.lease.size > kMaxSize) continue;
    Lease waiter = saved.lease;
    waiter.pool = PoolId{static_cast<std::size_t>(pool - pools_.begin())};
    waiter.linked = false;
    queue_.KeepPlace(std::move(waiter));
    recorded_places_.insert(id);
  }
  for (const LeaseId id : lost) End(leases_.at(id), Slab::kDestroy, Cause::kLost);
  for (const SessionId ghost : ghosts) CloseSession(ghost, Cause::kHolderDied);
  // The last daemon may have been killed between recording a drain and its revocations.
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    if (policy_.StateOf(pools_[i].spec().name) != PoolState::kClosed) continue;
    SetState(PoolId{i}, PoolState::kClosed);
  }
  return left_out;
}

}  // namespace commpool::daemon
