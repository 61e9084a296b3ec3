// NCCL for tests, simulated or real. Whichever libnccl.so.2 the loader finds is used.
#pragma once

#include <nccl.h>

#include "tests/support/gpu.h"

namespace commpool::testing {

void* LoadNccl();

struct NcclCalls {
  void* library = LoadNccl();

  COMMPOOL_BIND(ncclGetVersion);
  COMMPOOL_BIND(ncclGetErrorString);
  COMMPOOL_BIND(ncclGetUniqueId);
  COMMPOOL_BIND(ncclCommInitRankConfig);
  COMMPOOL_BIND(ncclCommGetAsyncError);
  COMMPOOL_BIND(ncclCommDestroy);
  COMMPOOL_BIND(ncclCommAbort);
  COMMPOOL_BIND(ncclCommRegister);
  COMMPOOL_BIND(ncclCommDeregister);
  COMMPOOL_BIND(ncclCommWindowRegister);
  COMMPOOL_BIND(ncclCommWindowDeregister);
  COMMPOOL_BIND(ncclAllGather);
  COMMPOOL_BIND(ncclReduceScatter);
};

const NcclCalls& Nccl();

// NCCL refuses two ranks on one GPU of one host. This makes it take the rank for a host of its own.
// REQUIRES: this process has not called NCCL yet.
void PoseAsHost(int rank);

// Returns the device for one of `size` ranks. With too few GPUs they share one, by PoseAsHost().
int PlaceRank(int rank, int size);

ncclUniqueId NewNcclId();

// The destructor aborts a communicator that is still there, which never waits for a peer.
class NcclCommunicator {
 public:
  enum class Calls { kBlocking, kNonBlocking };

  NcclCommunicator(const Context& context, const ncclUniqueId& id, int rank, int size,
                   Calls calls = Calls::kBlocking);
  NcclCommunicator(const NcclCommunicator&) = delete;
  ~NcclCommunicator();

  ncclComm_t get() const { return handle_; }

  // Waits while a call is in progress, and returns how that call or the communicator ended up.
  ncclResult_t Settle(ncclResult_t result = ncclInProgress) const;

  // Of floats. `count` is one rank's share.
  void AllGather(const void* from, void* to, std::size_t count, const Stream& stream) const;
  void ReduceScatter(const void* from, void* to, std::size_t count, const Stream& stream) const;

  // Both tell commpool, as the destructor does.
  void Destroy();
  void Abort();

 private:
  ncclResult_t End(decltype(&ncclCommAbort) how);
  void Check(ncclResult_t result, const char* call) const;

  const Context& context_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace commpool::testing
