// The runtime's CUDA IPC. Its handles are the driver's, under other names.
#include <bit>

#include "tests/sim/runtime/runtime.h"

namespace commpool::sim {

extern "C" {

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* devPtr) {
  return WithContext([&] {
    CUipcMemHandle made{};
    const CUresult result = cuIpcGetMemHandle(&made, AddressOf(devPtr));
    *handle = std::bit_cast<cudaIpcMemHandle_t>(made);
    return result;
  });
}

cudaError_t cudaIpcOpenMemHandle(void** devPtr, cudaIpcMemHandle_t handle, unsigned int flags) {
  return WithContext([&] {
    CUdeviceptr address = 0;
    const CUresult result =
        cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(handle), flags);
    *devPtr = reinterpret_cast<void*>(address);
    return result;
  });
}

// Like cudaFree, it waits for the card first.
cudaError_t cudaIpcCloseMemHandle(void* devPtr) {
  return WithContext([&] {
    const CUresult result = cuCtxSynchronize();
    return result == CUDA_SUCCESS ? cuIpcCloseMemHandle(AddressOf(devPtr)) : result;
  });
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return WithContext([&] {
    CUipcEventHandle made{};
    const CUresult result = cuIpcGetEventHandle(&made, event);
    *handle = std::bit_cast<cudaIpcEventHandle_t>(made);
    return result;
  });
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return WithContext(
      [&] { return cuIpcOpenEventHandle(event, std::bit_cast<CUipcEventHandle>(handle)); });
}

}  // extern "C"
}  // namespace commpool::sim
