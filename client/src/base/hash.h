#pragma once

#include <cstdint>

namespace commpool::client {

// A running hash that is the same on every machine, which std::hash is not. It catches ranks that
// differ by accident, not by design.
class Hash {
 public:
  Hash& Add(std::uint64_t word) {
    value_ = (value_ + word + 1) * 0x9e3779b97f4a7c15;
    value_ ^= value_ >> 32;
    return *this;
  }

  std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 0;
};

}  // namespace commpool::client
