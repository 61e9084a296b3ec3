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

  // Keeps the slab of a lease that has ended.
  void Keep(const Lease& lease, Time until);

  // A slab of exactly this lease's tenant and size. A parked chunk's must also have been one from
  // the same GPU, and a version's one of the same name: their processes are those that have it
  // mapped.
  std::optional<SlabId> Take(const Lease& wanted);
  bool HasParked(PoolId gpu, const std::string& tenant, Bytes size) const {
    return Find({gpu, tenant}, size) != shelf_.end();
  }
  // That very slab, if it is here.
  std::optional<Slab> Take(SlabId id);

  // The slab that has been kept longest, if its time is up at `now`.
  std::optional<Slab> TakeStale(Time now);

  // The slab that has been kept longest, if there is any.
  std::optional<Slab> TakeOldest() { return TakeStale(Time::max()); }

  Bytes bytes() const { return bytes_; }
  std::size_t count() const { return by_id_.size(); }

 private:
  // By what a slab is good for, and by size.
  using Shelf = std::set<std::tuple<Name, Bytes, SlabId>>;

  Shelf::const_iterator Find(const Name& wanted, Bytes wanted_size) const;
  Slab Remove(SlabId id);

  Shelf shelf_;
  std::unordered_map<SlabId, Shelf::iterator> by_id_;
  Deadlines<SlabId> deadlines_;
  Bytes bytes_ = 0;
};

}  // namespace commpool::daemon
