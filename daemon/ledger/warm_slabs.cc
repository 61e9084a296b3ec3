#include "daemon/ledger/warm_slabs.h"

namespace commpool::daemon {

void WarmSlabs::Keep(const std::string& tenant, Slab slab, Time until) {
  by_id_[slab.id] = shelf_.emplace(tenant, slab.size, slab.id).first;
  deadlines_.Set(slab.id, until);
  bytes_ += slab.size;
}

std::optional<SlabId> WarmSlabs::Take(const std::string& tenant, Bytes size) {
  const auto found = shelf_.lower_bound({tenant, size, SlabId{}});
  if (found == shelf_.end()) return std::nullopt;
  const auto& [its_tenant, its_size, id] = *found;
  if (its_tenant != tenant || its_size != size) return std::nullopt;
  return Remove(id).id;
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
