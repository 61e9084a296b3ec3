#include "tests/sim/communicator.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "tests/sim/devices.h"

namespace commpool::sim {
namespace {

using Communicators = std::map<ncclComm_t, std::shared_ptr<Communicator>>;

std::shared_ptr<Communicator> Live(ncclComm_t handle) {
  Require(LiveCommunicators().contains(handle), ncclInvalidArgument,
          "the communicator was destroyed or aborted, or never existed");
  return LiveCommunicators().at(handle);
}

// A real GPU runs a collective while its host does something else, such as wait for the very peer
// that needs the result. So once a peer has waited a while, its wait counts as one of ours.
void HelpWaitingPeers(const std::shared_ptr<Communicator>& communicator) {
  constexpr int kTicksBeforeHelping = 50;
  for (int ticks = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    const std::lock_guard lock(Lock());
    if (!communicator->mesh) return;
    const bool awaited = std::ranges::any_of(communicator->mesh->Receive(),
                                             [](const auto& peer) { return !peer.inputs.empty(); });
    ticks = awaited ? ticks + 1 : 0;
    if (ticks > kTicksBeforeHelping && !communicator->unfinished.empty()) {
      Advance(Marker(communicator->unfinished.front()));
    }
  }
}

void Init(ncclComm_t* handle, int size, const ncclUniqueId& id, int rank, bool blocking) {
  Require(rank >= 0 && rank < size, ncclInvalidArgument, "no rank ", rank, " among ", size);
  auto communicator = std::make_shared<Communicator>();
  communicator->rank = rank;
  communicator->size = size;
  communicator->gpu = InDriver(CurrentGpu);
  communicator->blocking = blocking;
  communicator->mesh.emplace(std::string(id.internal, ::strnlen(id.internal, sizeof id.internal)),
                             rank, size);
  const auto connect = [raw = communicator.get()] { return raw->mesh->Connect(); };
  // A blocking call that fails leaves no communicator.
  if (blocking) Complete(*communicator, connect, "the other ranks");
  RetainContext(communicator->gpu);
  communicator->helper = std::thread(HelpWaitingPeers, communicator);
  *handle = NewHandle<ncclComm_t>();
  Immortal<Communicators>()[*handle] = communicator;
  ++Counter("communicators");
  if (!blocking) Complete(*communicator, connect, "the other ranks");
}

// Queued collectives then finish without doing anything.
ncclResult_t End(const char* function, ncclComm_t handle, bool abort) {
  std::thread helper;
  const ncclResult_t result = EnterNccl(function, [&] {
    const std::shared_ptr<Communicator> communicator = abort ? Live(handle) : Ready(handle);
    Require(abort || communicator->unfinished.empty(), ncclInvalidUsage,
            "the communicator has collectives queued");
    Immortal<Communicators>().erase(handle);
    --Counter("communicators");
    helper = std::move(communicator->helper);
    communicator->mesh.reset();
    communicator->in_progress = nullptr;
    communicator->registrations.clear();
    communicator->unfinished.clear();
    InDriver([&] { ReleaseContext(communicator->gpu); });
  });
  if (helper.joinable()) helper.join();
  return result;
}

}  // namespace

ncclResult_t EnterNccl(std::string_view function, const std::function<void()>& body) noexcept {
  return static_cast<ncclResult_t>(Enter(Library::kNccl, function, body));
}

const Communicators& LiveCommunicators() { return Immortal<Communicators>(); }

std::shared_ptr<Communicator> Ready(ncclComm_t handle) {
  std::shared_ptr<Communicator> communicator = Live(handle);
  Require(!communicator->in_progress, ncclInvalidArgument,
          "the communicator's last call is still in progress");
  return communicator;
}

void Complete(Communicator& communicator, std::function<bool()> step, std::string_view what) {
  if (!communicator.blocking) {
    communicator.in_progress = std::move(step);
    throw Refusal{ncclInProgress};
  }
  Await(
      [&] {
        if (!communicator.mesh) throw Refusal{ncclInternalError};  // Aborted by another thread.
        return step();
      },
      ncclInternalError, what);
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  return EnterNccl(__func__, [&] { *version = NCCL_VERSION_CODE; });
}

const char* ncclGetErrorString(ncclResult_t result) {
#define NAME(code) \
  case code:       \
    return #code
  switch (result) {
    NAME(ncclSuccess);
    NAME(ncclUnhandledCudaError);
    NAME(ncclSystemError);
    NAME(ncclInternalError);
    NAME(ncclInvalidArgument);
    NAME(ncclInvalidUsage);
    NAME(ncclRemoteError);
    NAME(ncclInProgress);
    default:
      return "an unknown NCCL result";
  }
#undef NAME
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return EnterNccl(__func__, [&] {
    std::random_device random;
    *uniqueId = {};
    Cat("simulated-nccl/", random(), '-', random())
        .copy(uniqueId->internal, sizeof uniqueId->internal - 1);
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return EnterNccl(__func__, [&] { Init(comm, nranks, commId, rank, true); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return EnterNccl(__func__, [&] {
    Init(comm, nranks, commId, rank, config == nullptr || config->blocking != 0);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return End(__func__, comm, false); }

ncclResult_t ncclCommAbort(ncclComm_t comm) { return End(__func__, comm, true); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return EnterNccl(__func__, [&] {
    const std::shared_ptr<Communicator> communicator = Live(comm);
    try {
      if (communicator->in_progress && communicator->in_progress()) {
        communicator->in_progress = nullptr;
      }
    } catch (const Refusal& refusal) {
      communicator->in_progress = nullptr;
      communicator->async_error = static_cast<ncclResult_t>(refusal.result);
    }
    *asyncError = communicator->in_progress ? ncclInProgress : communicator->async_error;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return EnterNccl(__func__, [&] { *count = Ready(comm)->size; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return EnterNccl(__func__, [&] { *rank = Ready(comm)->rank; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return EnterNccl(__func__, [&] { *device = DeviceOf(Ready(comm)->gpu); });
}

}  // extern "C"
}  // namespace commpool::sim
