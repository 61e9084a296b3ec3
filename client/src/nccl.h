// The calls that commpool makes to NCCL. They go to the copy that the process has already loaded,
// since a communicator means nothing to any other. The context must be current for all of them.
#pragma once

#include <memory>

#include "client/src/patience.h"
#include "client/src/session.h"

namespace commpool::client {

// Such as 22809 for 2.28.9.
int NcclVersion();

// An ncclComm_t, which stays its creator's. Blocking or not.
class Communicator {
 public:
  explicit Communicator(void* handle) : handle_(handle) {}

  bool operator==(const Communicator&) const = default;

  int Size() const;
  int Rank() const;
  int Device() const;

  // Waits until no call on it is in progress. Throws if it has failed, as after a peer's death.
  void AwaitReady(Seconds limit) const;

  // Queues an all-gather of `size` bytes from each rank.
  void AllGather(const void* mine, void* all, std::size_t size, void* stream, Seconds limit) const;

 private:
  friend class NcclRegistration;

  void* handle_;
};

// One slab's registration with one communicator. The destructor does not deregister: that waits on
// the peers, so it is done only once they are known to be there.
class NcclRegistration {
 public:
  // Collective over the communicator for Mode::kSymmetric.
  NcclRegistration(Communicator communicator, Mode mode, void* data, Bytes size, Seconds limit);

  // False if NCCL's settings made it skip the registration.
  bool took() const { return *handle_ != nullptr; }

  void Deregister(Seconds limit);

 private:
  Communicator communicator_;
  Mode mode_;
  // On the heap because a non-blocking communicator writes it after the call has returned.
  std::unique_ptr<void*> handle_ = std::make_unique<void*>(nullptr);
};

}  // namespace commpool::client
