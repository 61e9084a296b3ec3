#include "tests/sim/nccl/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include "tests/sim/driver/devices.h"

namespace commpool::sim {
namespace {

using Communicators = std::map<ncclComm_t, std::shared_ptr<Communicator>>;

std::shared_ptr<Communicator> Live(ncclComm_t handle) {
  Require(LiveCommunicators().contains(handle), ncclInvalidArgument,
          "the communicator was destroyed or aborted, or never existed");
  return LiveCommunicators().at(handle);
}

// Set as the process exits: first to finish what its peers may need, then to stop.
enum class Exit { kNotYet, kFlushing, kDone };
Exit exit_stage = Exit::kNotYet;

// A real GPU runs a collective while its host does something else, such as wait for the very peer
// that needs the result. So once a peer has waited a while, its wait counts as one of ours.
void HelpWaitingPeers(const std::shared_ptr<Communicator>& communicator) {
  constexpr int kTicksBeforeHelping = 20;
  for (int ticks = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    const std::lock_guard lock(Lock());
    if (!communicator->mesh || exit_stage == Exit::kDone) return;
    const bool awaited = std::ranges::any_of(communicator->mesh->Receive(), [](const auto& peer) {
      return !peer.inputs.empty() || peer.sends_awaited > 0;
    });
    // It falls slowly, so that a peer that waits for many in a row waits long only for the first.
    ticks = std::clamp(ticks + (awaited ? 1 : -1), 0, 2 * kTicksBeforeHelping);
    const bool help = exit_stage == Exit::kFlushing || (awaited && ticks > kTicksBeforeHelping);
    if (help && !communicator->unfinished.empty())
      Advance(Marker(communicator->unfinished.front()));
  }
}

void FlushAtExit() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  const std::lock_guard lock(Lock());
  exit_stage = Exit::kFlushing;
  const auto flushed = [&] {
    return std::chrono::steady_clock::now() > deadline ||
           std::ranges::all_of(LiveCommunicators(),
                               [](const auto& entry) { return entry.second->unfinished.empty(); });
  };
  try {
    Await(flushed, ncclInternalError, "the peers");
  } catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): the violation has been noted.
  }
  for (const auto& [handle, communicator] : LiveCommunicators()) {
    communicator->mesh->Broadcast({.kind = Message::Kind::kGoodbye});
  }
  exit_stage = Exit::kDone;
}

// Through the driver's own function, as NCCL does, where a preloaded library can see it.
CUmemGenericAllocationHandle TakeMemory(int gpu, std::size_t size) {
  if (size == 0) return 0;
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, DeviceOf(gpu)}};
  CUmemGenericAllocationHandle handle = 0;
  Lock().unlock();
  const CUresult result = cuMemCreate(&handle, RoundUp(size, kGranularity), &properties, 0);
  Lock().lock();
  if (result != CUDA_SUCCESS) throw Refusal{ncclUnhandledCudaError};
  return handle;
}

void Init(ncclComm_t* handle, int size, const ncclUniqueId& id, int rank, bool blocking) {
  Require(rank >= 0 && rank < size, ncclInvalidArgument, "no rank ", rank, " among ", size);
  auto communicator = std::make_shared<Communicator>();
  communicator->rank = rank;
  communicator->size = size;
  InDriver([] { UseDevice(); });
  communicator->gpu = CurrentGpu();
  communicator->peer_access = size == 1 || Setting("NCCL_HOSTID").empty();
  communicator->blocking = blocking;
  communicator->mesh.emplace(std::string(id.internal, ::strnlen(id.internal, sizeof id.internal)),
                             rank, size);
  const auto connect = [raw = communicator.get()] { return raw->mesh->Connect(); };
  // A blocking call that fails leaves no communicator.
  if (blocking) Complete(*communicator, connect, "the other ranks");
  communicator->memory = TakeMemory(communicator->gpu, CommunicatorBytes());
  RetainContext(communicator->gpu);
  [[maybe_unused]] static const int flushes = std::atexit(FlushAtExit);
  communicator->helper = std::thread(HelpWaitingPeers, communicator);
  *handle = NewHandle<ncclComm_t>();
  Immortal<Communicators>()[*handle] = communicator;
  ++Counter("communicators");
  if (!blocking) Complete(*communicator, connect, "the other ranks");
}

// Before 2.29.7, what a communicator still maps as it ends stays until the process does.
void LeakMappings(Communicator& communicator) {
  for (auto& [key, registration] : communicator.registrations) {
    Immortal<std::vector<std::shared_ptr<Allocation>>>().push_back(registration.retained);
  }
  for (Mesh::Peer& peer : communicator.mesh->Receive()) {
    for (auto& [key, memory] : peer.mapped) {
      Immortal<std::vector<MemoryFd>>().push_back(std::move(memory));
    }
  }
}

// NCCL frees its connections first, and then sends through them to undo each registration that a
// peer has used. An abort does the same, but that, like a peer's failure, leaves the caller no
// choice.
void CheckRegistrationsAreGone(Communicator& communicator) {
  const auto used = [](const auto& entry) { return entry.second.last_collective > 0; };
  if (communicator.size > 1 && std::ranges::any_of(communicator.registrations, used) &&
      !PeerHasFailed(communicator)) {
    NoteViolation(
        "the communicator still has a registration that was used, and reads freed memory");
  }
}

// Queued collectives then finish without doing anything.
ncclResult_t End(const char* function, ncclComm_t handle, bool abort) {
  std::thread helper;
  CUmemGenericAllocationHandle memory = 0;
  const ncclResult_t result = EnterNccl(function, [&] {
    const std::shared_ptr<Communicator> communicator = abort ? Live(handle) : Ready(handle);
    Require(abort || communicator->unfinished.empty(), ncclInvalidUsage,
            "the communicator has collectives queued");
    if (!abort) {
      CheckRegistrationsAreGone(*communicator);
      communicator->mesh->Broadcast({.kind = Message::Kind::kGoodbye});
    }
    if (NcclVersion() < 22907) LeakMappings(*communicator);
    Immortal<Communicators>().erase(handle);
    --Counter("communicators");
    helper = std::move(communicator->helper);
    communicator->mesh.reset();
    memory = communicator->memory;
    communicator->in_progress = nullptr;
    communicator->registrations.clear();
    communicator->unfinished.clear();
    InDriver([&] { ReleaseContext(communicator->gpu); });
  });
  if (helper.joinable()) helper.join();
  if (memory != 0) cuMemRelease(memory);
  return result;
}

}  // namespace

CUmemAllocationHandleType NcclHandleType() {
  return HasImexChannel() ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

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

bool PeerHasFailed(Communicator& communicator) {
  return std::ranges::any_of(communicator.mesh->Receive(),
                             [](const auto& peer) { return peer.gone && !peer.said_goodbye; });
}

bool PeerIsGone(Communicator& communicator) {
  return std::ranges::any_of(communicator.mesh->Receive(), &Mesh::Peer::gone);
}

Work Operation(const std::shared_ptr<Communicator>& communicator, std::size_t bytes,
               std::function<bool()> step) {
  Work work;
  work.run = [communicator, step = std::move(step)] {
    if (!communicator->mesh) return true;
    if (!step()) return false;
    communicator->unfinished.pop_front();
    return true;
  };
  // NCCL orders a communicator's operations, also across streams.
  if (!communicator->unfinished.empty()) work.after.push_back(communicator->unfinished.back());
  work.seconds = static_cast<double>(bytes) / CollectiveSpeed();
  work.on_link = true;
  work.queued = [raw = communicator.get()](const Marker& end) { raw->unfinished.push_back(end); };
  return work;
}

Stream& StreamFor(const Communicator& communicator, CUstream handle) {
  Stream& stream = InDriver([&]() -> Stream& { return StreamOf(handle, communicator.gpu); });
  Require(stream.gpu == communicator.gpu, ncclInvalidArgument,
          "the stream is not on the communicator's device");
  return stream;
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
  return EnterNccl(__func__, [&] { *version = NcclVersion(); });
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

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "see the simulated driver's output"; }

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

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  return EnterNccl(__func__, [&] {
    const std::shared_ptr<Communicator> parent = Ready(comm);
    Mesh& mesh = *parent->mesh;
    mesh.Broadcast(
        {.kind = Message::Kind::kSplit, .rank = parent->rank, .color = color, .key = key});
    const auto missing = [](const Mesh::Peer& peer) { return peer.splits.empty(); };
    Await([&] { return std::ranges::none_of(mesh.Receive(), missing); }, ncclInternalError,
          "the other ranks' split");
    int size = 0;
    int rank = 0;
    for (Mesh::Peer& peer : mesh.Receive()) {
      const Message theirs = peer.splits.front();
      peer.splits.pop_front();
      if (theirs.color != color) continue;
      ++size;
      if (theirs.key < key || (theirs.key == key && theirs.rank < parent->rank)) ++rank;
    }
    const std::size_t name = std::hash<std::string>()(Cat(mesh.name(), '/', ++parent->splits));
    ncclUniqueId id{};
    Cat("simulated-nccl/", name, '-', color).copy(id.internal, sizeof id.internal - 1);
    *newcomm = nullptr;
    if (color == NCCL_SPLIT_NOCOLOR) return;
    InDriver([&] { UseDevice(DeviceOf(parent->gpu)); });
    Init(newcomm, size, id, rank, config == nullptr ? parent->blocking : config->blocking != 0);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return EnterNccl(__func__, [&] {
    const std::shared_ptr<Communicator> communicator = Ready(comm);
    if (communicator->unfinished.empty()) return;
    InDriver([&] { Finish(Marker(communicator->unfinished.back())); });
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
