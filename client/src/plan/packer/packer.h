// Packs buffers whose lifetimes are known into as few bytes as it can.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/bytes.h"

namespace commpool::client {

// The times t with begin <= t < end.
struct Lifetime {
  std::uint32_t begin;
  std::uint32_t end;

  bool operator==(const Lifetime&) const = default;
};

struct PackItem {
  Bytes size;
  // Not empty, ascending and disjoint. There are several where kinds of step that begin alike
  // share the buffer: their timelines are laid end to end, and it has one offset in all of them.
  std::vector<Lifetime> lifetimes;
};

struct Packing {
  std::vector<Bytes> offsets;  // One for each item.
  Bytes extent = 0;            // The highest offset + size.
};

// Gives items that are ever live together disjoint ranges. Each offset is made of sizes by adding
// and subtracting, so it is aligned as they all are.
//
// Pure: equal items give an equal packing on every machine, because the search is bounded by a
// count of work and never by time.
Packing Pack(std::span<const PackItem> items);

}  // namespace commpool::client
