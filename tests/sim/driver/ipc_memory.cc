// CUDA IPC for memory, which takes only that of cuMemAlloc.
#include <algorithm>
#include <map>

#include "tests/sim/driver/capture.h"
#include "tests/sim/driver/core.h"
#include "tests/sim/driver/ipc.h"
#include "tests/sim/driver/memory.h"

namespace commpool::sim {
namespace {

// A handle that is opened again gives the same address, and must be closed as often.
struct OpenedMemory {
  CUdeviceptr address;
  int references;
};

std::map<IpcName, OpenedMemory>& Opened() { return Immortal<std::map<IpcName, OpenedMemory>>(); }

}  // namespace

extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* pHandle, CUdeviceptr dptr) {
  return EnterCuda(__func__, [&] {
    const Mapping* mapping = FindMapping({dptr, 1});
    if (mapping == nullptr || !mapping->legacy || mapping->allocation->imported()) {
      throw Refusal{CUDA_ERROR_INVALID_VALUE};
    }
    IpcName::Of(mapping->allocation->fd()).PutIn(*pHandle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pdptr, CUipcMemHandle handle, unsigned int Flags) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    const int gpu = CurrentGpu();
    Require(Flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE,
            "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    const IpcName name = IpcName::In(handle);
    if (!Opened().contains(name)) {
      const Mapping& mapping = MapLegacy(Allocation::Import(name.Open().get()), gpu);
      Opened()[name] = {mapping.range.address, 0};
    }
    ++Opened().at(name).references;
    *pdptr = Opened().at(name).address;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    const auto found =
        std::ranges::find(Opened(), dptr, [](const auto& entry) { return entry.second.address; });
    Require(found != Opened().end(), CUDA_ERROR_INVALID_VALUE,
            "the address did not come from cuIpcOpenMemHandle");
    if (found->second.references == 1) UnmapLegacy(*FindMapping({dptr, 1}));
    if (--found->second.references == 0) Opened().erase(found);
  });
}

}  // extern "C"
}  // namespace commpool::sim
