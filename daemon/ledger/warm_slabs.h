// Released slabs that are kept for a while, because filling a new one takes ten times as long.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>

#include "daemon/ledger/deadlines.h"
#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// One pool's warm slabs. A mapping cannot be taken back, so a slab goes only to the tenant that
// had it before.
class WarmSlabs {
 public:
  struct Slab {
    SlabId id;
    Bytes size;
  };

  void Keep(const std::string& tenant, Slab slab, Time until);

  // A slab of exactly this tenant and size.
  std::optional<SlabId> Take(const std::string& tenant, Bytes size);

  // The slab that has been kept longest, if its time is up at `now`.
  std::optional<Slab> TakeStale(Time now);

  // The slab that has been kept longest, if there is any.
  std::optional<Slab> TakeOldest() { return TakeStale(Time::max()); }

  Bytes bytes() const { return bytes_; }
  std::size_t count() const { return by_id_.size(); }

 private:
  using Shelf = std::set<std::tuple<std::string, Bytes, SlabId>>;

  Slab Remove(SlabId id);

  Shelf shelf_;
  std::unordered_map<SlabId, Shelf::iterator> by_id_;
  Deadlines<SlabId> deadlines_;
  Bytes bytes_ = 0;
};

}  // namespace commpool::daemon
