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

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/kernel.h"
#include "tests/sim/driver/settings.h"
#include "tests/sim/driver/streams.h"
#include "tests/sim/nccl/mesh.h"

namespace commpool::sim {

// The kind of handle that NCCL exports memory as. With an IMEX channel it takes that of multi-node
// NVLink.
CUmemAllocationHandleType NcclHandleType();

struct Registration {
  Range range;
  Registered kind;  // kNo for memory that NCCL only takes note of, such as cudaMalloc's.
  bool as_window;   // Which call made it.
  std::uint64_t window = 0;
  // A window keeps its memory alive. Peers keep that of any registration that they have used.
  std::shared_ptr<Allocation> retained;
  std::uint64_t last_collective = 0;  // The latest to use it, counting from 1.
  std::unique_ptr<Tally> tally = std::make_unique<Tally>("registrations");
};

struct Communicator {
  int rank = 0;
  int size = 0;
  int gpu = 0;
  bool blocking = true;
  // False where the ranks pose as hosts of their own, as they must to share a GPU, and so talk
  // through sockets.
  bool peer_access = true;
  CUmemGenericAllocationHandle memory = 0;  // What it takes of the card.
  std::optional<Mesh> mesh;                 // Empty once destroyed or aborted.
  ncclResult_t async_error = ncclSuccess;
  std::function<bool()> in_progress;  // Completes a non-blocking call.
  std::map<void*, Registration> registrations;
  std::map<int, double> factors;  // Of the pre-multiplied sums, by their ncclRedOp_t.
  std::uint64_t splits = 0;
  std::uint64_t windows = 0;
  std::uint64_t collectives = 0;
  std::deque<Marker> unfinished;  // Behind each queued operation.
  std::thread helper;
};

// Enter() for an NCCL call.
ncclResult_t EnterNccl(std::string_view function, const std::function<void()>& body) noexcept;

// The same for one that launches a kernel.
inline ncclResult_t LaunchNccl(std::string_view function, const std::function<void()>& body) {
  return static_cast<ncclResult_t>(AsLaunch([&] { return EnterNccl(function, body); }));
}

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

bool PeerIsGone(Communicator& communicator);

// Whether a peer was killed or has aborted. One that ends in order leaves its proxy thread running
// for the others, or at least closes its sockets, so that a call to it returns.
bool PeerHasFailed(Communicator& communicator);

// Work for `communicator`, after all its earlier work, that takes the time of `bytes` on the link.
// `step` is called until it returns true, or the communicator ends.
Work Operation(const std::shared_ptr<Communicator>& communicator, std::size_t bytes,
               std::function<bool()> step);

// The stream of an operation. It is a violation if that is on another card.
Stream& StreamFor(const Communicator& communicator, CUstream handle);

// Waits until `step` returns true. On a non-blocking communicator it ends the call with
// ncclInProgress instead, and ncclCommGetAsyncError takes the steps.
void Complete(Communicator& communicator, std::function<bool()> step, std::string_view what);

}  // namespace commpool::sim
