// Registering memory with a simulated communicator, and the order in which that must be undone.
#include <unistd.h>

#include <algorithm>

#include "tests/sim/driver/capture.h"
#include "tests/sim/nccl/communicator.h"

namespace commpool::sim {
namespace {

// Whether a peer has begun a collective on its counterpart of `registration`, and waits for us.
bool PeersUse(Communicator& communicator, const Registration& registration) {
  for (const Mesh::Peer& peer : communicator.mesh->Receive()) {
    for (const Mesh::Input& input : peer.inputs) {
      for (const Placement& place : {input.message.input, input.message.output}) {
        if (place.registered == registration.kind && place.window == registration.window) {
          return !PeerIsGone(communicator);
        }
      }
    }
  }
  return false;
}

// Idle registered memory may be unmapped, as long as its addresses are never used again.
void CheckAddressChange(AddressChange change, Range range) {
  for (const auto& [handle, communicator] : LiveCommunicators()) {
    for (const auto& [key, registration] : communicator->registrations) {
      if (registration.kind == Registered::kNo || !registration.range.Overlaps(range)) continue;
      Require(change != AddressChange::kMap, CUDA_ERROR_INVALID_VALUE,
              "new pages under a registered address");
      Require(change != AddressChange::kFree, CUDA_ERROR_INVALID_VALUE,
              "a registered address is freed, and could get new pages");
      Require(!PeersUse(*communicator, registration), CUDA_ERROR_INVALID_VALUE,
              "the memory is registered, and peers use it");
    }
  }
}

const std::shared_ptr<Allocation>& Registrable(const Communicator& communicator, Range range) {
  WatchAddresses(CheckAddressChange);
  InDriver(RequireNoCapture);
  const Mapping* mapping = FindMapping(range);
  Require(range.size > 0 && mapping != nullptr && mapping->allocation->handle_types() != 0,
          ncclInvalidArgument, "the range is not inside one shareable cuMemCreate allocation");
  Require(mapping->allocation->gpu() == communicator.gpu, ncclInvalidArgument,
          "the memory is not on the communicator's device");
  Require(mapping->allocation->CanBeExported(NcclHandleType()), ncclUnhandledCudaError,
          "the memory was imported, or made for other handles, and cannot be exported again");
  InDriver([&] { Access(communicator.gpu, range, CU_MEM_ACCESS_FLAGS_PROT_READWRITE); });
  return mapping->allocation;
}

void* Add(Communicator& communicator, Registration registration) {
  return communicator.registrations.emplace(NewHandle<void*>(), std::move(registration))
      .first->first;
}

// Returns the handle, which is null if NCCL's settings make it skip the registration.
void* RegisterLocally(Communicator& communicator, Range range, bool as_window) {
  if (Setting("NCCL_LOCAL_REGISTER") == "0" || Setting("NCCL_P2P_USE_CUDA_MEMCPY") == "1") {
    return nullptr;
  }
  // torch registers the cudaMalloc segments of its private pools, a graph's in mid-capture.
  if (const Mapping* mapping = FindMapping(range); mapping != nullptr && mapping->legacy) {
    return Add(communicator, {range, Registered::kNo, as_window});
  }
  // From 2.29.2 on, the range may span allocations that touch.
  for (Range rest = range;;) {
    const Mapping* first = NcclVersion() >= 22902 ? FindMapping({rest.address, 1}) : nullptr;
    const CUdeviceptr end =
        first != nullptr ? std::min(first->range.end(), rest.end()) : rest.end();
    Registrable(communicator, {rest.address, end - rest.address});
    if (end == rest.end()) break;
    rest = {end, rest.end() - end};
  }
  return Add(communicator, {range, Registered::kLocal, as_window});
}

// symmetricSupport, in NCCL's init.cc.
bool SupportsWindows(const Communicator& communicator) {
  return communicator.peer_access && Setting("NCCL_WIN_ENABLE") != "0" &&
         Setting("NCCL_CUMEM_ENABLE") != "0" && Setting("COMMPOOL_SIM_WINDOWS") != "null";
}

// Takes every rank's next window if all have come. Calls are paired by their order alone.
bool MatchWindows(Communicator& communicator) {
  std::vector<Mesh::Peer>& peers = communicator.mesh->Receive();
  if (std::ranges::any_of(peers, [](const auto& peer) { return peer.windows.empty(); })) {
    return false;
  }
  const Message first = peers[0].windows.front();
  bool equal = true;
  for (Mesh::Peer& peer : peers) {
    equal &= peer.windows.front().window_bytes == first.window_bytes &&
             peer.windows.front().allocation_bytes == first.allocation_bytes;
    peer.windows.pop_front();
  }
  Require(equal, ncclInvalidUsage, "the ranks' windows differ in size");
  return true;
}

void CheckDeregistration(Communicator& communicator, const Registration& registration) {
  InDriver(RequireNoCapture);
  Require(FindMapping({registration.range.address, 1}) != nullptr &&
              FindMapping({registration.range.end() - 1, 1}) != nullptr,
          ncclInvalidUsage, "the memory was unmapped first");
  Require(!HasQueuedWork(registration.range), ncclInvalidUsage,
          "queued work still uses the memory");
  Require(!PeerHasFailed(communicator), ncclRemoteError,
          "a peer is gone, and the real call would wait for it");
  // On a GPU a peer that is running the collective ends it within microseconds of this rank. Here
  // it needs its process to be scheduled, and one that is not waiting for it never ends it.
  const auto peers_are_done = [&] {
    return std::ranges::all_of(communicator.mesh->Receive(), [&](const Mesh::Peer& peer) {
      return peer.collectives_done >= registration.last_collective;
    });
  };
  for (int naps = 0; naps < 1000 && !peers_are_done(); ++naps) ::usleep(1000);
  Require(peers_are_done(), ncclInvalidUsage, "a peer has not finished a collective on the memory");
}

void Deregister(ncclComm_t handle, void* key, bool as_window) {
  const std::shared_ptr<Communicator> communicator = Ready(handle);
  if (key == nullptr) return;
  const auto found = communicator->registrations.find(key);
  Require(found != communicator->registrations.end(), ncclInvalidArgument,
          "the communicator has no such registration");
  const Registration& registration = found->second;
  Require(registration.as_window == as_window, ncclInvalidArgument,
          "this is the wrong call for that kind of registration");
  if (registration.kind != Registered::kNo) CheckDeregistration(*communicator, registration);
  communicator->mesh->Broadcast(
      {.kind = Message::Kind::kUnmap, .key = reinterpret_cast<std::int64_t>(key)});
  communicator->registrations.erase(found);
}

}  // namespace

extern "C" {

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  return EnterNccl(__func__, [&] {
    const Range range{reinterpret_cast<CUdeviceptr>(buff), size};
    *handle = RegisterLocally(*Ready(comm), range, /*as_window=*/false);
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return EnterNccl(__func__, [&] { Deregister(comm, handle, /*as_window=*/false); });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int /*winFlags*/) {
  return EnterNccl(__func__, [&] {
    const std::shared_ptr<Communicator> communicator = Ready(comm);
    const Range range{reinterpret_cast<CUdeviceptr>(buff), size};
    *win = nullptr;
    if (!SupportsWindows(*communicator)) {
      if (NcclVersion() >= 22902) return;
      *win = static_cast<ncclWindow_t>(RegisterLocally(*communicator, range, /*as_window=*/true));
      return;
    }
    const std::shared_ptr<Allocation> allocation = Registrable(*communicator, range);
    Require(range.address % NCCL_WIN_REQUIRED_ALIGNMENT == 0, ncclInvalidArgument,
            "the window is not aligned");
    communicator->mesh->Broadcast({.kind = Message::Kind::kWindow,
                                   .window_bytes = size,
                                   .allocation_bytes = allocation->size()});
    const auto step = [raw = communicator.get(), range, win, allocation] {
      if (!MatchWindows(*raw)) return false;
      Require(FindMapping(range) != nullptr, ncclInvalidUsage, "the memory was unmapped meanwhile");
      *win = static_cast<ncclWindow_t>(
          Add(*raw, {range, Registered::kWindow, /*as_window=*/true, ++raw->windows, allocation}));
      return true;
    };
    Complete(*communicator, step, "the other ranks' windows");
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  return EnterNccl(__func__, [&] { Deregister(comm, win, /*as_window=*/true); });
}

}  // extern "C"
}  // namespace commpool::sim
