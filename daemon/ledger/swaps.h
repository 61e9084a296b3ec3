// Switches that the host has room for only if both sides move at once.
#pragma once

#include <functional>
#include <vector>

#include "daemon/ledger/context.h"
#include "daemon/ledger/queue.h"

namespace commpool::daemon {

// Gangs that can be admitted together, although none can be by itself. The departures give the
// arrivals their room on the GPUs, and the arrivals give the departures theirs on the host.
struct Swap {
  std::vector<Queue::Requests> departures;
  std::vector<Queue::Requests> arrivals;
};

// The first that there is, in the order of `line`. It is empty if there is none. An arrival that
// `is_heard` is false of is passed over: it would not move.
Swap FindSwap(const Context& context, const std::vector<Queue::Requests>& line,
              const std::function<bool(const RoomRequest&)>& is_heard);

}  // namespace commpool::daemon
