// A simulated NCCL communicator.
#pragma once

#include <nccl.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>

#include "tests/sim/core.h"
#include "tests/sim/mesh.h"
#include "tests/sim/scheduler.h"

namespace commpool::sim {

struct Registration {
  Registration(Range range, Registered kind, std::uint64_t window)
      : range(range), kind(kind), window(window) {
    if (kind == Registered::kWindow) retained = FindMapping(range)->allocation;
  }

  Range range;
  Registered kind;
  std::uint64_t window;
  std::shared_ptr<Allocation> retained;  // A window keeps its memory alive.
  std::uint64_t last_collective = 0;     // The latest to use it, counting from 1.
  Tally tally{"registrations"};
};

struct Communicator {
  int rank = 0;
  int size = 0;
  int gpu = 0;
  bool blocking = true;
  std::optional<Mesh> mesh;  // Empty once destroyed or aborted.
  ncclResult_t async_error = ncclSuccess;
  std::function<bool()> in_progress;  // Completes a non-blocking call.
  std::map<void*, Registration> registrations;
  std::uint64_t windows = 0;
  std::uint64_t collectives = 0;
  std::deque<Marker> unfinished;  // Behind each queued collective.
  std::thread helper;
};

// Enter() for an NCCL call.
ncclResult_t EnterNccl(std::string_view function, const std::function<void()>& body) noexcept;

// Runs a check of the simulated driver, and gives its refusal NCCL's code for that.
template <typename Check>
decltype(auto) InDriver(Check check) {
  try {
    return check();
  } catch (const Refusal&) {
    throw Refusal{ncclUnhandledCudaError};
  }
}

const std::map<ncclComm_t, std::shared_ptr<Communicator>>& LiveCommunicators();

// It is a violation if the communicator is gone or still busy with a non-blocking call.
std::shared_ptr<Communicator> Ready(ncclComm_t handle);

// Waits until `step` returns true. On a non-blocking communicator it ends the call with
// ncclInProgress instead, and ncclCommGetAsyncError takes the steps.
void Complete(Communicator& communicator, std::function<bool()> step, std::string_view what);

}  // namespace commpool::sim
