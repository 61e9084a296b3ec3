// Streams, as the driver's calls and the other simulated libraries see them.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <vector>

#include "tests/sim/driver/capture.h"
#include "tests/sim/driver/devices.h"
#include "tests/sim/driver/scheduler.h"

namespace commpool::sim {

struct Stream {
  int gpu = 0;
  bool legacy = false;
  bool blocking = true;  // Ordered with the legacy default stream.
  int priority = 0;      // Only remembered.
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  CapturePoint captured;
  std::optional<ContextResident> resident;  // Not set for a default stream.
  std::vector<Range> freed;                 // See poison.h.
};

// The default streams are those of `gpu`, or else of this thread's context. An unknown handle is a
// violation.
Stream& StreamOf(CUstream handle, std::optional<int> gpu = std::nullopt);

std::vector<Stream*> AllStreams();

// Queues work, and returns the marker behind it. A capturing stream adds it to its graph instead.
Marker Submit(Stream& stream, const Launch& launch);
Marker Submit(Stream& stream, Work work);

}  // namespace commpool::sim
