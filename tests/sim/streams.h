// Streams, as the driver's calls and the simulated NCCL see them.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "tests/sim/devices.h"
#include "tests/sim/scheduler.h"

namespace commpool::sim {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
};

struct Stream {
  int gpu = 0;
  bool legacy = false;
  bool blocking = true;  // Ordered with the legacy default stream.
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::optional<Capture> capture;
  std::optional<ContextResident> resident;  // Not set for a default stream.
};

// The default streams are those of this thread's context. An unknown handle is a violation.
Stream& StreamOf(CUstream handle);

std::vector<Stream*> AllStreams();

// Queues `work` and returns the marker behind it. A capturing stream drops it: graphs never run.
Marker Submit(Stream& stream, Work work);

}  // namespace commpool::sim
