// What graph capture forbids. Breaking either rule is a violation and invalidates the capture.
#pragma once

#include <cuda.h>

#include "tests/sim/streams.h"

namespace commpool::sim {

// For a call that is unsafe during a capture that this thread's capture mode makes it see.
void RequireNoCapture();

// For a call that `stream` cannot take while it captures.
void RequireNotCapturing(Stream& stream, CUresult result);

}  // namespace commpool::sim
