// Counts the places that buffers need if they live from one step into a later one.
#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "common/bytes.h"

namespace commpool::client {

// How many slots the carried buffers of each size take turns in.
using Slots = std::map<Bytes, std::uint32_t>;

// A variable that each step rebinds needs two slots, since its old buffer dies only once the new
// one exists. A queue of the last k needs k + 1. Only buffers that have been released count, so one
// that stays for good gets none. Time is in acquires. Pure.
class CarriedBuffers {
 public:
  // For all sizes together. A workload that goes past it is counted again from nothing.
  static constexpr std::size_t kMaxSlots = 4096;

  // REQUIRES: `released` never falls from one call to the next.
  void Add(Bytes size, std::uint64_t acquired, std::uint64_t released) {
    if (slots_ == kMaxSlots) *this = {};
    // Taking the slot that came free last leaves the fewest in all.
    std::multiset<std::uint64_t>& free_from = by_size_[size];
    const auto busy = free_from.upper_bound(acquired);
    if (busy == free_from.begin()) {
      free_from.insert(released);
      ++slots_;
      return;
    }
    auto slot = free_from.extract(std::prev(busy));
    slot.value() = released;
    free_from.insert(std::move(slot));
  }

  std::uint32_t SlotsFor(Bytes size) const {
    const auto found = by_size_.find(size);
    return found == by_size_.end() ? 0 : static_cast<std::uint32_t>(found->second.size());
  }

 private:
  std::map<Bytes, std::multiset<std::uint64_t>> by_size_;  // When each slot came free.
  std::size_t slots_ = 0;
};

}  // namespace commpool::client
