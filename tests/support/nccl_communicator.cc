#include "tests/support/nccl_communicator.h"

#include <cstdlib>
#include <utility>

#include "commpool/commpool.h"
#include "tests/support/wait.h"

namespace commpool::testing {
namespace {

void CheckNccl(ncclResult_t result, const char* call) {
  if (result == ncclSuccess) return;
  throw Failure(Code::kInternal, call, " failed: ", Nccl().ncclGetErrorString(result));
}

}  // namespace

void* LoadNccl() {
  void* library = ::dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Failure(Code::kNotFound, "no NCCL: ", ::dlerror());
  return library;
}

const NcclCalls& Nccl() {
  static const NcclCalls calls;
  return calls;
}

void PoseAsHost(int rank) {
  ::setenv("NCCL_HOSTID", Cat("rank-", rank).c_str(), 1);
  ::setenv("NCCL_NET", "Socket", 1);
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  ::setenv("NCCL_MNNVL_ENABLE", "0", 1);
}

int PlaceRank(int rank, int size) {
  if (GpuCount() >= size) return rank;
  PoseAsHost(rank);
  return 0;
}

ncclUniqueId NewNcclId() {
  ncclUniqueId id{};
  CheckNccl(Nccl().ncclGetUniqueId(&id), "ncclGetUniqueId");
  return id;
}

NcclCommunicator::NcclCommunicator(const Context& context, const ncclUniqueId& id, int rank,
                                   int size, Calls calls)
    : context_(context) {
  const Context::Scope scope(context_);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = calls == Calls::kBlocking ? 1 : 0;
  Check(Nccl().ncclCommInitRankConfig(&handle_, size, id, rank, &config), "ncclCommInitRankConfig");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already loaded NCCL.
NcclCommunicator::~NcclCommunicator() {
  if (handle_ != nullptr) End(Nccl().ncclCommAbort);
}

ncclResult_t NcclCommunicator::Settle(ncclResult_t result) const {
  const auto settled = [&] {
    if (result != ncclInProgress) return true;
    CheckNccl(Nccl().ncclCommGetAsyncError(handle_, &result), "ncclCommGetAsyncError");
    return result != ncclInProgress;
  };
  return WaitUntil(settled, Seconds(60)) ? result : ncclInProgress;
}

void NcclCommunicator::AllGather(const void* from, void* to, std::size_t count,
                                 const Stream& stream) const {
  const Context::Scope scope(context_);
  Check(Nccl().ncclAllGather(from, to, count, ncclFloat32, handle_, stream.get()), "ncclAllGather");
}

void NcclCommunicator::ReduceScatter(const void* from, void* to, std::size_t count,
                                     const Stream& stream) const {
  const Context::Scope scope(context_);
  Check(Nccl().ncclReduceScatter(from, to, count, ncclFloat32, ncclSum, handle_, stream.get()),
        "ncclReduceScatter");
}

void NcclCommunicator::Destroy() {
  const Context::Scope scope(context_);
  const ncclResult_t result = End(Nccl().ncclCommDestroy);
  if (result != ncclInProgress) CheckNccl(result, "ncclCommDestroy");
}

void NcclCommunicator::Abort() {
  const Context::Scope scope(context_);
  const ncclResult_t result = End(Nccl().ncclCommAbort);
  if (result != ncclInProgress) CheckNccl(result, "ncclCommAbort");
}

ncclResult_t NcclCommunicator::End(decltype(&ncclCommAbort) how) {
  const ncclResult_t result = how(handle_);
  commpool_communicator_ended(std::exchange(handle_, nullptr));
  return result;
}

void NcclCommunicator::Check(ncclResult_t result, const char* call) const {
  CheckNccl(Settle(result), call);
}

}  // namespace commpool::testing
