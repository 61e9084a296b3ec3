// What the packer's searches have in common.
#pragma once

#include <bit>
#include <cstdint>

#include "client/src/packer_puzzle.h"

namespace commpool::client::packer {

// Packs one puzzle again and again. Each attempt gives more weight to the blocks that the one
// before left too high.
class Search {
 public:
  virtual ~Search() = default;

  // `goal` is the extent that would be good enough.
  virtual Packing Attempt(Bytes goal, Work& work) = 0;
};

// SplitMix64. The standard library's distributions differ between implementations.
class Random {
 public:
  std::int64_t Below(std::int64_t bound) {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return static_cast<std::int64_t>((z ^ (z >> 31)) % static_cast<std::uint64_t>(bound));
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
