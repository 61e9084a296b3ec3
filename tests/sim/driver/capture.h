// Capturing streams into graphs, and what a capture forbids.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "tests/sim/driver/scheduler.h"

namespace commpool::sim {

struct Stream;
struct Capture;

// Makes a piece of work. A graph calls it at each launch, and so finds its addresses anew.
using Launch = std::function<Work()>;

// Where a stream or an event stands in a capture, if it is in one.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::set<std::size_t> after;  // The nodes that the next one will depend on.
};

struct Graph {
  struct Node {
    Launch launch;
    const void* stream;           // The one that it was captured on.
    std::set<std::size_t> after;  // Earlier nodes.
  };

  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

// An unknown handle is a violation.
Graph& GraphOf(CUgraph handle);

// REQUIRES: `stream` is capturing.
void AddNode(Stream& stream, const Launch& launch);

// Makes `stream` depend on `point`, which draws it into that capture.
void JoinCapture(Stream& stream, const CapturePoint& point);

// Breaking either of these two rules is a violation, and invalidates the capture.

// For a call that is unsafe during a capture that this thread's capture mode makes it see.
void RequireNoCapture();

// For a call that `stream` cannot take while it captures.
void RequireNotCapturing(Stream& stream, CUresult result);

}  // namespace commpool::sim
