// Serves the buffers that have no planned or reserved place.
#pragma once

#include <map>
#include <set>

#include "client/src/plan/arena.h"

namespace commpool::client {

// Decides which unregistered slabs a group should hold, and cuts buffers from them. Pure.
//
// It starts frugal, for a step that is being learned: best fit over growing slabs would peak at 1.8
// times the live bytes. So a buffer of more than one granule gets a slab of its own, reused at that
// size, and empty slabs go back as needed to stay under the live peak. That costs daemon calls, so
// a workload that shows no sign of settling is switched to best fit over slabs that grow
// geometrically, where the calls soon stop.
class DynamicArena {
 public:
  // Frugality ends after this many new slabs, or slabs of this many sizes.
  static constexpr std::size_t kFrugalSlabs = 256;
  static constexpr std::size_t kFrugalSizes = 48;

  // Give back the empty slabs in `trade`, and lease one of `size`.
  struct Growth {
    Bytes size;
    std::vector<SlabId> trade;

    bool operator==(const Growth&) const = default;
  };

  explicit DynamicArena(Bytes granularity) : granularity_(granularity) {}

  // Returns nullopt if the arena must grow first.
  std::optional<Range> Take(Bytes size);
  void Give(const Range& range);

  // How best to make room for a buffer of `size`, and how to do so in the fewest bytes.
  Growth Grow(Bytes size) const;
  Growth GrowLeast(Bytes size) const;

  // Adds the slab that a Growth asked for.
  void Add(SlabId slab, Bytes size);
  // Adds a slab of which `taken` is in use.
  void Adopt(SlabId slab, Bytes size, const std::vector<Range>& taken);
  // Hands out no more of `slab`. Its ranges must not be given back afterwards.
  void Remove(SlabId slab);

  // The slabs with no buffer in them, least recently used first.
  std::vector<SlabId> Empty() const;

  // Notes the end of a step that kept to the plan. Returns the slabs that the last two such steps
  // had no use for, nor any step between. After as many with no lease it is frugal again. Each time
  // that slabs then prove to be needed after all, it takes twice as many steps. So a loop that
  // leaves the plan at any fixed period stops leasing.
  std::vector<SlabId> EndPlannedStep();

 private:
  struct Slab {
    Bytes size;
    bool shared;  // In `arena_`. Otherwise one buffer has all of it.
    std::size_t live = 0;
    std::uint64_t last_use = 0;
    std::uint64_t last_step = 0;
  };

  bool frugal() const { return leases_ < kFrugalSlabs && sizes_.size() < kFrugalSizes; }
  Bytes BusyBytes() const;

  const Bytes granularity_;
  Arena arena_;
  std::map<SlabId, Slab> slabs_;
  Bytes high_water_ = 0;  // The most that was ever in slabs with buffers in them.
  std::size_t leases_ = 0;
  std::set<Bytes> sizes_;
  std::uint64_t clock_ = 0;
  std::uint64_t planned_steps_ = 0;
  std::uint64_t idle_steps_allowed_ = 2;
  std::uint64_t last_lease_step_ = 0;
  bool gave_back_ = false;  // Since the last lease.
};

}  // namespace commpool::client
