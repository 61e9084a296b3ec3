#include "client/src/plan/dynamic_arena.h"

#include <algorithm>
#include <utility>

namespace commpool::client {

std::optional<Range> DynamicArena::Take(Bytes size) {
  const Bytes whole = RoundUp(size, granularity_);
  const auto own = std::ranges::find_if(slabs_, [whole](const auto& entry) {
    return !entry.second.shared && entry.second.live == 0 && entry.second.size == whole;
  });
  const std::optional<Range> range =
      own != slabs_.end() ? Range{own->first, 0, size} : arena_.Take(size);
  if (!range) return std::nullopt;
  Slab& slab = slabs_.at(range->slab);
  slab.last_use = ++clock_;
  slab.last_step = planned_steps_;
  if (slab.live++ == 0) high_water_ = std::max(high_water_, BusyBytes());
  return range;
}

void DynamicArena::Give(const Range& range) {
  Slab& slab = slabs_.at(range.slab);
  --slab.live;
  slab.last_use = ++clock_;
  slab.last_step = planned_steps_;
  if (slab.shared) {
    arena_.Give(range);
  } else if (!frugal()) {
    slab.shared = true;
    arena_.Add(range.slab, slab.size);
  }
}

DynamicArena::Growth DynamicArena::Grow(Bytes size) const {
  Growth growth = GrowLeast(size);
  const Bytes busy = BusyBytes();
  Bytes idle = 0;
  for (const SlabId slab : growth.trade) idle += slabs_.at(slab).size;
  if (!frugal()) {
    const Bytes merged = RoundUp(idle + (busy + idle) / 4, granularity_);
    growth.size = std::max(growth.size, std::min(merged, kMaxSize));
    return growth;
  }
  const Bytes spare = high_water_ - std::min(high_water_, busy + growth.size);
  std::size_t traded = 0;
  while (idle > spare) idle -= slabs_.at(growth.trade[traded++]).size;
  growth.trade.resize(traded);
  return growth;
}

DynamicArena::Growth DynamicArena::GrowLeast(Bytes size) const {
  return {RoundUp(size, granularity_), Empty()};
}

void DynamicArena::Add(SlabId slab, Bytes size) {
  if (frugal() && size > granularity_) {
    slabs_[slab] = {.size = size, .shared = false};
  } else {
    Adopt(slab, size, {});
  }
  if (frugal()) sizes_.insert(size);
  ++leases_;
  last_lease_step_ = planned_steps_;
  if (std::exchange(gave_back_, false)) idle_steps_allowed_ *= 2;
}

void DynamicArena::Adopt(SlabId slab, Bytes size, const std::vector<Range>& taken) {
  slabs_[slab] = {.size = size,
                  .shared = true,
                  .live = taken.size(),
                  .last_use = ++clock_,
                  .last_step = planned_steps_};
  arena_.Add(slab, size, taken);
}

void DynamicArena::Remove(SlabId slab) {
  arena_.Remove(slab);
  slabs_.erase(slab);
}

std::vector<SlabId> DynamicArena::Empty() const {
  std::vector<SlabId> empty;
  for (const auto& [id, slab] : slabs_) {
    if (slab.live == 0) empty.push_back(id);
  }
  std::ranges::stable_sort(empty, {}, [this](SlabId id) { return slabs_.at(id).last_use; });
  return empty;
}

std::vector<SlabId> DynamicArena::EndPlannedStep() {
  ++planned_steps_;
  const auto is_recent = [&](std::uint64_t step) {
    return planned_steps_ - step <= idle_steps_allowed_;
  };
  if (!is_recent(last_lease_step_)) {
    leases_ = 0;
    sizes_.clear();
  }
  std::vector<SlabId> unused = Empty();
  std::erase_if(unused, [&](SlabId id) { return is_recent(slabs_.at(id).last_step); });
  gave_back_ |= !unused.empty();
  return unused;
}

Bytes DynamicArena::BusyBytes() const {
  Bytes busy = 0;
  for (const auto& [id, slab] : slabs_) busy += slab.live > 0 ? slab.size : 0;
  return busy;
}

}  // namespace commpool::client
