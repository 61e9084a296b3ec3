// The form that the packer's stages work on.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "client/src/plan/packer/packer.h"
#include "common/bytes.h"

namespace commpool::client::packer {

// Steps of an inner loop, each worth a few nanoseconds. It stands in for a clock, on which ranks
// would not agree.
using Work = std::uint64_t;

// One lifetime of a block.
struct Span {
  std::uint32_t begin;
  std::uint32_t end;
  // The handovers at which it gets its memory and passes it on. See packer_handover.h.
  std::uint32_t from = 0;
  std::uint32_t to = 0;

  auto operator<=>(const Span&) const = default;
};

// An item, or several that have been fused.
struct Block {
  Bytes size;
  std::vector<Span> spans;

  auto operator<=>(const Block&) const = default;
};

// Blocks whose time is counted in sections. A new section starts only where a release is followed
// by an acquire, which keeps every overlap and forgets the order within a run of either.
struct Subproblem {
  // Takes blocks in any unit of time. Leaves one handover between each two sections.
  explicit Subproblem(std::vector<Block> unsectioned);

  // The most bytes that are live in one section: no packing spans less.
  Bytes Peak() const;

  // For each handover, the bytes that end at it less those that begin at it.
  std::vector<std::int64_t> Surpluses() const;

  Packing PackingOf(std::vector<Bytes> offsets) const;

  auto operator<=>(const Subproblem&) const = default;

  std::vector<Block> blocks;
  std::uint32_t sections = 0;
  std::uint32_t handovers = 0;
};

// Items that can be packed without regard to any others, at `base` and above.
struct Part {
  Bytes base;
  std::vector<std::uint32_t> items;  // One for each block.
  Subproblem subproblem;
};

// Cuts a step wherever nothing is live. An item that lives as long as its whole part goes beneath
// the rest, which may then fall apart further. Sets the offsets of such items, and returns the
// others. Neither move can make the best packing worse.
std::vector<Part> Separate(std::span<const PackItem> items, std::span<Bytes> offsets);

}  // namespace commpool::client::packer
