#include "tests/daemon/ledger_model.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace commpool::daemon {

std::vector<LeaseId> LedgerModel::Where(const auto& matches) const {
  std::vector<LeaseId> ids;
  for (const auto& [id, entry] : entries_) {
    if (matches(entry)) ids.push_back(id);
  }
  return ids;
}

void LedgerModel::Advance(Time now) {
  now_ = now;
  const auto due = [&](Stage stage) {
    std::vector<LeaseId> ids = Where([&](const Entry& e) {
      return e.stage == stage && e.deadline <= now && (stage == Stage::kWaiting || !e.session);
    });
    std::ranges::stable_sort(ids, {}, [&](LeaseId id) { return entries_.at(id).deadline; });
    return ids;
  };
  for (const LeaseId id : due(Stage::kHeld)) LetGo(id, false);
  for (Settle(); !due(Stage::kWaiting).empty(); Settle()) {
    Refuse(due(Stage::kWaiting).front(), Code::kTimeout);
  }
}

void LedgerModel::Disconnect(SessionId id) {
  RefusePending(id);
  sessions_.at(id).connected = false;
  if (Where([&](const Entry& e) { return e.session == id && e.stage == Stage::kHeld; }).empty()) {
    sessions_.erase(id);
  }
}

void LedgerModel::Close(SessionId id) {
  RefusePending(id);
  const auto held = [&](const Entry& e) { return e.session == id && e.stage == Stage::kHeld; };
  for (const LeaseId lease : Where(held)) LetGo(lease, false);
  sessions_.erase(id);
}

void LedgerModel::Request(LeaseId id, const SessionRequest& request) {
  const PoolSpec& pool = options_.pools[Number(request.pool)];
  Entry entry{Stage::kAdmitted,
              request.session,
              sessions_.at(request.session).tenant,
              request.pool,
              RoundUp(request.size, pool.granularity),
              request.group,
              request.origin,
              now_ + request.timeout};
  const bool held_before = RankHolds(entry);
  Release(request.trade);
  if (!Fits(entry) || (HasWaiters(entry.pool) && !held_before)) entry.stage = Stage::kWaiting;
  entries_[id] = entry;
  if (entry.stage == Stage::kWaiting &&
      (RankHolds(entry) || request.timeout == Duration::zero() || entry.size > pool.limit)) {
    Refuse(id, Code::kOutOfMemory);
  }
}

void LedgerModel::Request(LeaseId id, const OperatorRequest& request) {
  const Bytes size = RoundUp(request.size, options_.pools[Number(request.pool)].granularity);
  const Entry entry{.stage = Stage::kAdmitted,
                    .tenant = request.tenant,
                    .pool = request.pool,
                    .size = size,
                    .ttl = request.ttl};
  const bool admitted = Fits(entry) && !HasWaiters(entry.pool);
  entries_[id] = entry;
  if (!admitted) Refuse(id, Code::kOutOfMemory);
}

void LedgerModel::Release(const std::vector<SlabReturn>& slabs) {
  for (const SlabReturn& slab : slabs) LetGo(slab.lease, !slab.unclean);
}

void LedgerModel::Revoke(LeaseId id) {
  entries_.at(id).revoked = true;
  if (!entries_.at(id).session) LetGo(id, false);
}

void LedgerModel::Failed(SlabId id) { failed_size_ = slabs_.extract(id).mapped().size; }

bool LedgerModel::Fits(const Entry& entry) const {
  Bytes total = entry.size;
  for (const auto& [id, other] : entries_) {
    if (other.pool == entry.pool && other.stage != Stage::kWaiting) total += other.size;
  }
  return total <= options_.pools[Number(entry.pool)].limit;
}

bool LedgerModel::RankHolds(const Entry& entry) const {
  const auto its_own = [&](const Entry& e) {
    return e.stage == Stage::kHeld && e.session == entry.session && e.pool == entry.pool &&
           e.group.id == entry.group.id && e.group.rank == entry.group.rank;
  };
  return !Where(its_own).empty();
}

bool LedgerModel::HasWaiters(PoolId pool) const {
  const auto waits = [&](const Entry& e) { return e.pool == pool && e.stage == Stage::kWaiting; };
  return !Where(waits).empty();
}

bool LedgerModel::PeersMayWrite(const Entry& entry) const {
  const auto a_peers = [&](const Entry& e) {
    return e.stage == Stage::kHeld && e.registered && e.tenant == entry.tenant &&
           e.group.id == entry.group.id &&
           (e.session != entry.session || e.group.rank != entry.group.rank);
  };
  return !Where(a_peers).empty();
}

LeaseState LedgerModel::StateOf(const Entry& entry) const {
  if (entry.stage == Stage::kDraining) return LeaseState::kDraining;
  if (entry.revoked) return LeaseState::kRevoked;
  if (!entry.session) return LeaseState::kActive;
  const Session& session = sessions_.at(*entry.session);
  const bool silent = !session.connected || now_ - session.heard >= options_.lease_ttl;
  return silent ? LeaseState::kExpired : LeaseState::kActive;
}

void LedgerModel::LetGo(LeaseId id, bool clean) {
  Entry& entry = entries_.at(id);
  if (entry.registered && !clean) {
    entry.stage = Stage::kDraining;
  } else {
    Slab& slab = slabs_.at(entry.slab);
    slab.stage = Slab::Stage::kUnused;
    if (clean && !entry.registered && !entry.revoked && entry.origin == Origin::kDaemon) {
      slab.reusable_from = now_;
    }
    entries_.erase(id);
  }
  const auto drained = [&](const Entry& e) {
    return e.stage == Stage::kDraining && !PeersMayWrite(e);
  };
  for (const LeaseId gone : Where(drained)) {
    slabs_.at(entries_.extract(gone).mapped().slab).stage = Slab::Stage::kUnused;
  }
}

void LedgerModel::Refuse(LeaseId id, Code code) {
  entries_.erase(id);
  refusals_due_[id] = code;
}

void LedgerModel::RefusePending(SessionId id) {
  const auto pending = [&](const Entry& e) { return e.session == id && e.stage < Stage::kHeld; };
  for (const LeaseId lease : Where(pending)) Refuse(lease, Code::kFailedPrecondition);
}

void LedgerModel::Settle() {
  std::map<PoolId, bool> blocked;
  for (auto& [id, entry] : entries_) {
    if (entry.stage != Stage::kWaiting || blocked[entry.pool]) continue;
    blocked[entry.pool] = !Fits(entry);
    if (!blocked[entry.pool]) entry.stage = Stage::kAdmitted;
  }
}

void LedgerModel::Check(const Ledger& ledger, const Effects& effects) {
  Settle();
  for (const Effect& effect : effects) {
    std::visit([this](const auto& what) { Observe(what); }, effect);
  }
  failed_size_.reset();
  ASSERT_TRUE(refusals_due_.empty()) << "a request was not refused";
  CheckLeases(ledger);
  for (std::size_t i = 0; i < options_.pools.size(); ++i) {
    CheckPool(PoolId{i}, ledger);
  }
}

void LedgerModel::Observe(const CreateSlab& create) {
  ASSERT_TRUE(
      slabs_.emplace(create.slab, Slab{Slab::Stage::kCreating, create.pool, create.size}).second);
}

void LedgerModel::Observe(const FreeSlab& free) {
  ASSERT_EQ(slabs_.at(free.slab).stage, Slab::Stage::kUnused) << "freed while in use, or twice";
  slabs_.at(free.slab).stage = Slab::Stage::kFreeing;
}

void LedgerModel::Observe(const Event& event) {
  const Lease& lease = event.lease;
  ASSERT_EQ(told_.contains(lease.id), event.cause != Cause::kGranted);
  ASSERT_NE(std::exchange(told_[lease.id], lease.state), lease.state) << "an event with no change";
  if (lease.state == LeaseState::kReleased) told_.erase(lease.id);
  if (event.cause != Cause::kGranted) return;

  Entry& entry = entries_.at(lease.id);
  ASSERT_EQ(entry.stage, Stage::kAdmitted) << "granted out of turn";
  if (entry.origin == Origin::kClient) {
    ASSERT_TRUE(
        slabs_.emplace(lease.slab, Slab{Slab::Stage::kUnused, entry.pool, entry.size}).second);
  }
  Slab& slab = slabs_.at(lease.slab);
  ASSERT_EQ(slab.stage, Slab::Stage::kUnused) << "one slab in two leases";
  ASSERT_EQ(slab.pool, entry.pool);
  ASSERT_EQ(slab.size, entry.size);
  if (!slab.tenant.empty()) {
    ASSERT_EQ(slab.tenant, entry.tenant) << "a slab passed between tenants";
    ASSERT_TRUE(slab.reusable_from) << "a tainted slab was reused";
  }
  slab = {Slab::Stage::kLeased, entry.pool, entry.size, entry.tenant};
  entry.stage = Stage::kHeld;
  entry.slab = lease.slab;
  entry.deadline = now_ + entry.ttl;
}

void LedgerModel::Observe(const Refusal& refusal) {
  if (const auto due = refusals_due_.extract(refusal.lease)) {
    ASSERT_EQ(refusal.why.code(), due.mapped());
    return;
  }
  // Only a failed creation excuses the refusal of a request that was admitted.
  ASSERT_EQ(failed_size_, entries_.at(refusal.lease).size) << refusal.why.what();
  failed_size_.reset();
  entries_.erase(refusal.lease);
  Settle();
}

void LedgerModel::CheckLeases(const Ledger& ledger) const {
  std::map<LeaseId, LeaseState> expected;
  for (const auto& [id, entry] : entries_) {
    if (entry.stage >= Stage::kHeld) expected[id] = StateOf(entry);
  }
  std::map<LeaseId, LeaseState> actual;
  for (const auto& [id, lease] : ledger.leases()) actual[id] = lease.state;
  ASSERT_EQ(actual, expected);
  ASSERT_EQ(told_, expected);
}

void LedgerModel::CheckPool(PoolId pool, const Ledger& ledger) const {
  const PoolUsage usage = ledger.pool(pool).usage();
  std::map<Slab::Stage, Bytes> slabs;
  Bytes existing = 0;
  for (const auto& [id, slab] : slabs_) {
    if (slab.pool != pool) continue;
    slabs[slab.stage] += slab.size;
    existing += slab.size;
    if (slab.stage == Slab::Stage::kUnused) {
      ASSERT_TRUE(slab.reusable_from && now_ - *slab.reusable_from < options_.warm_for)
          << "slab " << Number(id) << " should have been freed";
    }
  }
  std::map<Stage, Bytes> leases;
  for (const auto& [id, entry] : entries_) {
    if (entry.pool == pool) leases[entry.stage] += entry.size;
  }

  ASSERT_LE(usage.leased + usage.idle, options_.pools[Number(pool)].limit);
  ASSERT_LE(existing, usage.leased + usage.idle) << "a slab is not charged";
  ASSERT_LE(usage.leased, slabs[Slab::Stage::kLeased] + leases[Stage::kAdmitted]);
  ASSERT_EQ(usage.draining, leases[Stage::kDraining]);
  const auto waits = [&](const Entry& e) { return e.pool == pool && e.stage == Stage::kWaiting; };
  ASSERT_EQ(ledger.WaitingForRoom(pool), Where(waits).size());
  if (slabs[Slab::Stage::kCreating] + slabs[Slab::Stage::kFreeing] == 0) {
    ASSERT_EQ(leases[Stage::kAdmitted], 0) << "a request is stuck";
    ASSERT_EQ(usage.leased, slabs[Slab::Stage::kLeased]);
    ASSERT_EQ(usage.idle, slabs[Slab::Stage::kUnused]);
  }
}

}  // namespace commpool::daemon
