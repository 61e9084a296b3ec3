// Lengths of memory.
#pragma once

#include <cstdint>
#include <string>

namespace commpool {

using Bytes = std::uint64_t;

// The largest buffer, slab or pool: 256 TiB. Sums of many such sizes cannot overflow.
inline constexpr Bytes kMaxSize = Bytes{1} << 48;

// Throws kInvalidArgument unless 1 <= size <= kMaxSize.
void CheckSize(Bytes size);

constexpr Bytes RoundUp(Bytes size, Bytes unit) { return (size + unit - 1) / unit * unit; }

// "512 B", "2.0 MiB", "2.4 GiB".
std::string FormatBytes(Bytes size);

}  // namespace commpool
