// Best fit with coalescing.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/src/base/types.h"

namespace commpool::client {

struct Range {
  SlabId slab;
  Bytes offset;
  Bytes size;

  bool operator==(const Range&) const = default;
};

// Hands out ranges of slabs. It deals in offsets and never touches memory.
//
// Placement depends only on the order of calls, so ranks that make the same calls get the same
// offsets. Not thread-safe.
class Arena {
 public:
  // Adds a slab, free but for `taken`, which are disjoint.
  void Add(SlabId slab, Bytes size, std::vector<Range> taken = {});

  // Hands out no more of `slab`. Its ranges must not be given back afterwards.
  void Remove(SlabId slab);

  // Returns the start of the smallest free range that fits, or nullopt if a new slab is needed.
  std::optional<Range> Take(Bytes size);

  // Takes the parts of `range` that are free, and returns them.
  std::vector<Range> TakeWithin(Range range);

  // REQUIRES: `range` came from Take() or TakeWithin(), or was `taken`, and has not been given
  // back.
  void Give(Range range);

 private:
  // The same free ranges twice. Sorted vectors, because there are few holes and moving them is
  // quicker than allocating tree nodes.
  std::vector<Range> by_place_;
  std::vector<Range> by_size_;
};

}  // namespace commpool::client
