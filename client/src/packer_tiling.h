// Solves exactly the steps that leave no byte to spare, which are the hardest for a search.
#pragma once

#include <optional>

#include "client/src/packer_puzzle.h"

namespace commpool::client::packer {

// Returns a packing that spans exactly the peak, if every handover can pass on one unbroken range.
//
// Take the handovers as the nodes of a graph and the blocks as its edges. A packing without gaps is
// a drawing of that graph without crossings, and any such drawing gives a packing: the order of the
// edges around a node is the order of those blocks in memory.
std::optional<Packing> Tile(const Puzzle& puzzle);

}  // namespace commpool::client::packer
