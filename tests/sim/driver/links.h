// Makes copies take real time, on links that all the machine's processes share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tests/sim/driver/traffic.h"

namespace commpool::sim {

// The bytes that a copy or a fill moves. Between cards, `gpu` is the source.
struct Transfer {
  int gpu = 0;
  Route route = Route::kWithinGpu;
  std::size_t size = 0;
  bool pageable = false;
};

// A transfer's place in the machine's traffic. An empty one has ended.
struct Booking {
  std::uint64_t id = 0;
  double earliest_end = 0;  // As Now() gives it. Other copies can only put it off.
};

// Counts the transfer's bytes and starts it, or lines it up behind `after`. The result is empty if
// it takes no time.
Booking Book(const Transfer& transfer, const Booking& after);

// If the transfer has not ended, this tells Await() when to ask again.
bool HasEnded(Booking& booking);

}  // namespace commpool::sim
