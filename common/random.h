// Numbers that name something, and that nobody can guess.
#pragma once

#include <cstdint>
#include <random>

namespace commpool {

// Never 0.
inline std::uint64_t RandomId() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>(1)(source);
}

}  // namespace commpool
