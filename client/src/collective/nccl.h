// The calls that commpool makes to NCCL. They go to the copy that the process has already loaded,
// since a communicator means nothing to any other. The context must be current for all of them.
#pragma once

#include <atomic>

#include "client/src/base/timeouts.h"
#include "client/src/session/lease.h"

namespace commpool::client {

// Such as 22809 for 2.28.9.
int NcclVersion();

// An ncclComm_t, which stays its creator's. Blocking or not.
class Communicator {
 public:
  explicit Communicator(void* handle) : handle_(handle) {}

  // From now on every call throws kUnavailable, and none reaches NCCL. Thread-safe.
  void NoteEnded() { handle_ = nullptr; }

  int Size() const;
  int Rank() const;
  int Device() const;

  // Waits until no call on it is in progress. Throws if it has failed, as after a peer's death.
  void AwaitReady(Seconds limit) const;

  // Queues an all-gather of `size` bytes from each rank.
  void AllGather(const void* mine, void* all, std::size_t size, void* stream, Seconds limit) const;

  // Collective for Mode::kSymmetric. `handle` stays null if NCCL skips the registration. After a
  // kTimeout NCCL may yet write it.
  void Register(Mode mode, void* data, Bytes size, void** handle, Seconds limit) const;
  void Deregister(Mode mode, void* handle, Seconds limit) const;

 private:
  void* Live() const;

  std::atomic<void*> handle_;
};

}  // namespace commpool::client
