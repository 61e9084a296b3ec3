// What the packer's searches have in common.
#pragma once

#include <bit>
#include <cstdint>

#include "client/src/plan/packer/subproblem.h"

namespace commpool::client::packer {

// For each block, those that are ever live with it.
using Neighbours = std::vector<std::vector<std::uint32_t>>;

// Packs one subproblem again and again. Each attempt gives more weight to the blocks that the one
// before left too high.
class Search {
 public:
  virtual ~Search() = default;

  // `goal` is the extent that would be good enough.
  virtual Packing Attempt(Bytes goal, Work& work) = 0;
};

// Scrambles the bits, as SplitMix64 does.
constexpr std::uint64_t Mix(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// The standard library's distributions differ between implementations.
class Random {
 public:
  template <typename Integer>
  Integer Below(Integer bound) {
    state_ += 0x9e3779b97f4a7c15;
    return static_cast<Integer>(Mix(state_) % static_cast<std::uint64_t>(bound));
  }

 private:
  std::uint64_t state_ = 0;
};

// About 256 * log2(value + 1), without floating point.
constexpr std::int64_t Log(std::uint64_t value) {
  const int zeros = std::countl_zero(++value);
  return (63 - zeros) * 256 + static_cast<std::int64_t>((value << zeros >> 55) % 256);
}

}  // namespace commpool::client::packer
