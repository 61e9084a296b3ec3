// Finds blocks that belong side by side.
//
// A handover is a set of blocks that end between two sections, with a set that begins there. If
// both sets have the same bytes, the second can take exactly the first one's room, and a packing
// without waste is likely to do just that. It is a guess, so a search must not rely on it alone.
#pragma once

#include <cstdint>
#include <vector>

#include "client/src/packer_puzzle.h"

namespace commpool::client::packer {

// Splits the handover between each two sections into small ones of equal bytes, and one for the
// blocks that are left over.
void SplitHandovers(Puzzle& puzzle, Work& work);

// Appends a block for each stretch of idle bytes that can be traced from the handover that leaves
// them over to the one that takes them up, so that a search keeps other blocks out of it.
// REQUIRES: the handovers have been split.
void PlugHoles(Puzzle& puzzle, Work& work);

// A smaller puzzle with the same peak. Blocks that come from one handover and go to one are stacked
// into a single block, and a block that hands over to just one of its own size is joined with it.
class Fusion {
 public:
  // REQUIRES: the handovers of `original` have been split. So are those of puzzle().
  Fusion(Puzzle original, Work& work);

  const Puzzle& puzzle() const { return puzzle_; }

  // Turns the offsets of puzzle()'s blocks into those of the original's.
  std::vector<Bytes> Unfuse(const std::vector<Bytes>& fused) const;

 private:
  struct Place {
    std::uint32_t block;
    Bytes offset;  // Within that block.
  };

  std::vector<Place> Stack();
  std::vector<Place> Join();
  void Follow(const std::vector<Place>& moves);

  Puzzle puzzle_;
  std::vector<Place> places_;  // One for each original block.
};

}  // namespace commpool::client::packer
