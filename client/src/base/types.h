// The few types that every layer of the library uses.
#pragma once

#include <cstdint>

#include "common/bytes.h"

namespace commpool::client {

// Every buffer's offset and length is a multiple of this, as in PyTorch's allocator.
inline constexpr Bytes kAlignment = 512;

// A group numbers its slabs from 1.
enum class SlabId : std::uint64_t {};

// Defined in memory/slabs.h. The planner keeps pointers to them, and never looks inside.
class Slab;

}  // namespace commpool::client
