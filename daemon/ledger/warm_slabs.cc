#include "daemon/ledger/warm_slabs.h"

namespace commpool::daemon {
namespace {

Name UseOf(const Lease& lease) {
  return lease.kind == Kind::kVersion ? lease.full_name() : Name{lease.parked_from, lease.tenant};
}

}  // namespace

void WarmSlabs::Keep(const Lease& lease, Time until) {
  by_id_[lease.slab] = shelf_.emplace(UseOf(lease), lease.size, lease.slab).first;
  deadlines_.Set(lease.slab, until);
  bytes_ += lease.size;
}

WarmSlabs::Shelf::const_iterator WarmSlabs::Find(const Name& wanted, Bytes wanted_size) const {
  const auto found = shelf_.lower_bound({wanted, wanted_size, {}});
  if (found == shelf_.end()) return found;
  const auto& [use, size, id] = *found;
  return use == wanted && size == wanted_size ? found : shelf_.end();
}

std::optional<SlabId> WarmSlabs::Take(const Lease& wanted) {
  const auto found = Find(UseOf(wanted), wanted.size);
  return found == shelf_.end() ? std::nullopt : std::optional(Remove(std::get<SlabId>(*found)).id);
}

std::optional<WarmSlabs::Slab> WarmSlabs::Take(SlabId id) {
  return by_id_.contains(id) ? std::optional(Remove(id)) : std::nullopt;
}

std::optional<WarmSlabs::Slab> WarmSlabs::TakeStale(Time now) {
  const std::optional<SlabId> id = deadlines_.TakeDue(now);
  return id ? std::optional(Remove(*id)) : std::nullopt;
}

WarmSlabs::Slab WarmSlabs::Remove(SlabId id) {
  const Shelf::iterator place = by_id_.extract(id).mapped();
  const Slab slab{id, std::get<Bytes>(*place)};
  shelf_.erase(place);
  deadlines_.Clear(id);
  bytes_ -= slab.size;
  return slab;
}

}  // namespace commpool::daemon
