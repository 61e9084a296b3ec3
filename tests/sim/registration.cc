// Registering memory with a simulated communicator, and the order in which that must be undone.
#include <algorithm>

#include "tests/sim/capture.h"
#include "tests/sim/communicator.h"

namespace commpool::sim {
namespace {

bool AnyPeerIsGone(Communicator& communicator) {
  return std::ranges::any_of(communicator.mesh->Receive(), &Mesh::Peer::gone);
}

// Whether a peer has begun a collective on its counterpart of `registration`, and waits for us.
bool PeersUse(Communicator& communicator, const Registration& registration) {
  for (const Mesh::Peer& peer : communicator.mesh->Receive()) {
    for (const Mesh::Input& input : peer.inputs) {
      for (const Placement& place : {input.message.input, input.message.output}) {
        if (place.registered == registration.kind && place.window == registration.window) {
          return !AnyPeerIsGone(communicator);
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
      if (!registration.range.Overlaps(range)) continue;
      Require(change != AddressChange::kMap, CUDA_ERROR_INVALID_VALUE,
              "new pages under a registered address");
      Require(change != AddressChange::kFree, CUDA_ERROR_INVALID_VALUE,
              "a registered address is freed, and could get new pages");
      Require(!PeersUse(*communicator, registration), CUDA_ERROR_INVALID_VALUE,
              "the memory is registered, and peers use it");
    }
  }
}

const Allocation& Registrable(const Communicator& communicator, Range range) {
  WatchAddresses(CheckAddressChange);
  InDriver(RequireNoCapture);
  const Mapping* mapping = FindMapping(range);
  Require(range.size > 0 && mapping != nullptr && mapping->allocation->shareable(),
          ncclInvalidArgument, "the range is not inside one shareable cuMemCreate allocation");
  Require(mapping->allocation->gpu() == communicator.gpu, ncclInvalidArgument,
          "the memory is not on the communicator's device");
  Require(mapping->allocation->CanBeExported(), ncclUnhandledCudaError,
          "the memory was imported, and cannot be exported again");
  InDriver([&] { Access(communicator.gpu, range, CU_MEM_ACCESS_FLAGS_PROT_READWRITE); });
  return *mapping->allocation;
}

void* Add(Communicator& communicator, Range range, Registered kind, std::uint64_t window) {
  return communicator.registrations.try_emplace(NewHandle<void*>(), range, kind, window)
      .first->first;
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

void Deregister(ncclComm_t handle, void* key, Registered kind) {
  const std::shared_ptr<Communicator> communicator = Ready(handle);
  InDriver(RequireNoCapture);
  const auto found = communicator->registrations.find(key);
  Require(found != communicator->registrations.end(), ncclInvalidArgument,
          "the communicator has no such registration");
  const Registration& registration = found->second;
  Require(registration.kind == kind, ncclInvalidArgument,
          "this is the wrong call for that kind of registration");
  Require(FindMapping(registration.range) != nullptr, ncclInvalidUsage,
          "the memory was unmapped first");
  Require(!HasQueuedWork(registration.range), ncclInvalidUsage,
          "queued work still uses the memory");
  Require(!AnyPeerIsGone(*communicator), ncclRemoteError,
          "a peer is gone, and the real call would wait for it");
  for (const Mesh::Peer& peer : communicator->mesh->Receive()) {
    Require(peer.collectives_done >= registration.last_collective, ncclInvalidUsage,
            "a peer has not finished a collective on the memory");
  }
  communicator->registrations.erase(found);
}

}  // namespace

extern "C" {

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  return EnterNccl(__func__, [&] {
    const std::shared_ptr<Communicator> communicator = Ready(comm);
    const Range range{reinterpret_cast<CUdeviceptr>(buff), size};
    Registrable(*communicator, range);
    *handle = Add(*communicator, range, Registered::kLocal, 0);
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return EnterNccl(__func__, [&] { Deregister(comm, handle, Registered::kLocal); });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int /*winFlags*/) {
  return EnterNccl(__func__, [&] {
    const std::shared_ptr<Communicator> communicator = Ready(comm);
    const Range range{reinterpret_cast<CUdeviceptr>(buff), size};
    const Allocation& allocation = Registrable(*communicator, range);
    Require(range.address % NCCL_WIN_REQUIRED_ALIGNMENT == 0, ncclInvalidArgument,
            "the window is not aligned");
    *win = nullptr;
    communicator->mesh->Broadcast({.kind = Message::Kind::kWindow,
                                   .window_bytes = size,
                                   .allocation_bytes = allocation.bytes().size()});
    const auto step = [raw = communicator.get(), range, win] {
      if (!MatchWindows(*raw)) return false;
      Require(FindMapping(range) != nullptr, ncclInvalidUsage, "the memory was unmapped meanwhile");
      *win = static_cast<ncclWindow_t>(Add(*raw, range, Registered::kWindow, ++raw->windows));
      return true;
    };
    Complete(*communicator, step, "the other ranks' windows");
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  return EnterNccl(__func__, [&] { Deregister(comm, win, Registered::kWindow); });
}

}  // extern "C"
}  // namespace commpool::sim
