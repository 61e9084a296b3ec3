// The link between each card and the host, which takes real time, since processes share it.
#pragma once

#include <chrono>
#include <cstddef>

namespace commpool::sim {

enum class Direction { kToGpu, kToHost };

// Books the link for a copy, behind those that any process has booked in that direction, and
// returns when the copy ends. Small copies take no time.
std::chrono::steady_clock::time_point BookCopy(int gpu, Direction direction, std::size_t size,
                                               bool pinned);

// Takes as long as pinning `size` bytes does, without the lock.
void PayForPinning(std::size_t size);

}  // namespace commpool::sim
