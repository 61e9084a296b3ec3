#include "client/src/collective/nccl.h"

#include <nccl.h>

#include "common/dynamic_library.h"

namespace commpool::client {
namespace {

// Null, which to dlsym means the whole program, where NCCL is linked statically.
void* LoadedNccl() { return ::dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD); }

struct Library {
  void* library = LoadedNccl();

  COMMPOOL_BIND(ncclGetVersion);
  COMMPOOL_BIND(ncclGetErrorString);
  COMMPOOL_BIND(ncclCommCount);
  COMMPOOL_BIND(ncclCommUserRank);
  COMMPOOL_BIND(ncclCommCuDevice);
  COMMPOOL_BIND(ncclCommGetAsyncError);
  COMMPOOL_BIND(ncclCommRegister);
  COMMPOOL_BIND(ncclCommDeregister);
  COMMPOOL_BIND(ncclAllGather);
};

// Apart, because NCCL before 2.27 has no windows and can still register locally.
struct WindowLibrary {
  void* library = LoadedNccl();

  COMMPOOL_BIND(ncclCommWindowRegister);
  COMMPOOL_BIND(ncclCommWindowDeregister);
};

const Library& Nccl() {
  static const Library library;
  return library;
}

const WindowLibrary& Windows() {
  static const WindowLibrary library;
  return library;
}

void Check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw Failure(Code::kInternal, call, " failed: ", Nccl().ncclGetErrorString(result),
                ". NCCL_DEBUG=WARN makes NCCL say why.");
}

ncclComm_t Raw(void* handle) { return static_cast<ncclComm_t>(handle); }

int Ask(decltype(&ncclCommCount) question, void* handle, const char* call) {
  int answer = 0;
  Check(question(Raw(handle), &answer), call);
  return answer;
}

}  // namespace

int NcclVersion() {
  int version = 0;
  Check(Nccl().ncclGetVersion(&version), "ncclGetVersion");
  return version;
}

void* Communicator::Live() const {
  void* handle = handle_;
  if (handle == nullptr) {
    throw Failure(Code::kUnavailable, "an NCCL communicator has been destroyed or aborted");
  }
  return handle;
}

int Communicator::Size() const { return Ask(Nccl().ncclCommCount, Live(), "ncclCommCount"); }
int Communicator::Rank() const { return Ask(Nccl().ncclCommUserRank, Live(), "ncclCommUserRank"); }
int Communicator::Device() const {
  return Ask(Nccl().ncclCommCuDevice, Live(), "ncclCommCuDevice");
}

void Communicator::AwaitReady(Seconds limit) const {
  ncclResult_t state = ncclSuccess;
  if (!PollUntil(limit, [&] {
        Check(Nccl().ncclCommGetAsyncError(Raw(Live()), &state), "ncclCommGetAsyncError");
        return state != ncclInProgress;
      })) {
    throw Failure(Code::kTimeout, "waited ", limit.count(),
                  " s for a call on an NCCL communicator to finish: abort the communicator");
  }
  Check(state, "an NCCL communicator");
}

void Communicator::AllGather(const void* mine, void* all, std::size_t size, void* stream,
                             Seconds limit) const {
  AwaitReady(limit);
  Check(Nccl().ncclAllGather(mine, all, size, ncclUint8, Raw(Live()),
                             static_cast<cudaStream_t>(stream)),
        "ncclAllGather");
  AwaitReady(limit);
}

void Communicator::Register(Mode mode, void* data, Bytes size, void** handle, Seconds limit) const {
  AwaitReady(limit);
  if (mode == Mode::kLocal) {
    return Check(Nccl().ncclCommRegister(Raw(Live()), data, size, handle), "ncclCommRegister");
  }
  auto* window = reinterpret_cast<ncclWindow_t*>(handle);
  Check(Windows().ncclCommWindowRegister(Raw(Live()), data, size, window, NCCL_WIN_COLL_SYMMETRIC),
        "ncclCommWindowRegister");
  AwaitReady(limit);
}

void Communicator::Deregister(Mode mode, void* handle, Seconds limit) const {
  if (mode == Mode::kLocal) {
    Check(Nccl().ncclCommDeregister(Raw(Live()), handle), "ncclCommDeregister");
  } else {
    Check(Windows().ncclCommWindowDeregister(Raw(Live()), static_cast<ncclWindow_t>(handle)),
          "ncclCommWindowDeregister");
  }
  AwaitReady(limit);
}

}  // namespace commpool::client
