#include "daemon/ledger/holder_index.h"

#include "common/check.h"

namespace commpool::daemon {
namespace {

bool IsOfARank(const Lease& lease) {
  return lease.kind == Kind::kGroup || (lease.kind == Kind::kClaim && lease.group.id != 0);
}

auto RankOf(const Lease& lease, const Holder& holder) {
  return std::tuple(holder.session, lease.pool, lease.group.id, lease.group.rank);
}

}  // namespace

void HolderIndex::Add(const Lease& lease, const Holder& holder) {
  ++changes_;
  for (const Owner owner : {ProcessOf(holder), SessionOf(holder)}) {
    holds_.emplace(owner, lease.pool, lease.skipped, lease.place);
  }
  if (!IsOfARank(lease)) return;
  ++ranks_.try_emplace(RankOf(lease, holder), RankPlace{lease.place, lease.skipped})
        .first->second.leases;
}

void HolderIndex::Remove(const Lease& lease, const Holder& holder) {
  ++changes_;
  for (const Owner owner : {ProcessOf(holder), SessionOf(holder)}) {
    holds_.erase(holds_.find({owner, lease.pool, lease.skipped, lease.place}));
  }
  if (!IsOfARank(lease)) return;
  const auto rank = ranks_.find(RankOf(lease, holder));
  COMMPOOL_CHECK(rank != ranks_.end(), "lease ", Number(lease.id), " was never added");
  if (--rank->second.leases == 0) ranks_.erase(rank);
}

bool HolderIndex::ProcessHolds(const Holder& holder, PoolId pool) const {
  return Earliest(ProcessOf(holder), pool, false) || Earliest(ProcessOf(holder), pool, true);
}

std::optional<HolderIndex::RankPlace> HolderIndex::PlaceOfRank(const Lease& request) const {
  if (!IsOfARank(request)) return std::nullopt;
  const auto rank = ranks_.find(RankOf(request, *request.holder));
  return rank == ranks_.end() ? std::nullopt : std::optional(rank->second);
}

HolderIndex::Standing HolderIndex::StandingOf(const Holder& holder, const Lease& waiter,
                                              LeaseId place) const {
  Owner owner = ProcessOf(holder);
  if (waiter.holder && ProcessOf(*waiter.holder) == owner) {
    if (waiter.holder->session == holder.session) return Standing::kNone;
    owner = SessionOf(holder);
  }
  const std::optional<LeaseId> in_order = Earliest(owner, waiter.pool, false);
  const std::optional<LeaseId> skipped = Earliest(owner, waiter.pool, true);
  if (in_order.value_or(place) < place || skipped.value_or(place) < place)
    return Standing::kEarlier;
  return in_order ? Standing::kLater : Standing::kNone;
}

HolderIndex::Owner HolderIndex::SessionOf(const Holder& holder) {
  return -static_cast<Owner>(holder.session);
}

HolderIndex::Owner HolderIndex::ProcessOf(const Holder& holder) {
  return holder.pid != 0 ? holder.pid : SessionOf(holder);
}

std::optional<LeaseId> HolderIndex::Earliest(Owner owner, PoolId pool, bool skipped) const {
  const auto first = holds_.lower_bound({owner, pool, skipped, LeaseId{}});
  if (first == holds_.end()) return std::nullopt;
  const LeaseId place = std::get<LeaseId>(*first);
  return *first == std::tuple(owner, pool, skipped, place) ? std::optional(place) : std::nullopt;
}

}  // namespace commpool::daemon
