// What NVIDIA's own libraries and Triton see. They reach the driver through cuGetProcAddress, or
// load kernels, and need far more than is simulated. So they are told that there is no GPU.
#include <cuda.h>
#include <dlfcn.h>

#include <string_view>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/kernel.h"

namespace {

CUresult NoDevice() { return CUDA_ERROR_NO_DEVICE; }

// The simulation's own launches carry their host code as the last argument.
CUresult LaunchHostCode(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream, void**, void** extra) {
  if (function != nullptr) return NoDevice();
  return static_cast<CUresult>((*static_cast<const std::function<int()>*>(*extra))());
}

}  // namespace

int commpool::sim::AsLaunch(const std::function<int()>& submit) {
  static void* const launch = [] {
    void* found = nullptr;
    void* look_up =
        ::dlsym(::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuGetProcAddress_v2");
    reinterpret_cast<decltype(&cuGetProcAddress)>(look_up)("cuLaunchKernel", &found, CUDA_VERSION,
                                                           0, nullptr);
    return found;
  }();
  void* extra = const_cast<std::function<int()>*>(&submit);
  return reinterpret_cast<decltype(&LaunchHostCode)>(launch)(nullptr, 1, 1, 1, 1, 1, 1, 0, nullptr,
                                                             nullptr, &extra);
}

CUresult cuGetProcAddress(const char* symbol, void** pfn, int /*cudaVersion*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* symbolStatus) {
  const std::string_view name = symbol;
  *pfn = name == "cuGetProcAddress"     ? reinterpret_cast<void*>(&cuGetProcAddress)
         : name == "cuLaunchKernel"     ? reinterpret_cast<void*>(&LaunchHostCode)
         : name == "cuDriverGetVersion" ? reinterpret_cast<void*>(&cuDriverGetVersion)
                                        : reinterpret_cast<void*>(&NoDevice);
  if (symbolStatus != nullptr) *symbolStatus = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

// Inductor loads Triton's launcher even for a graph with no kernel, and that links against these.
#define COMMPOOL_NOT_SIMULATED(name)          \
  extern "C" int Missing_##name() asm(#name); \
  int Missing_##name() { return commpool::sim::NotSimulated(#name, CUDA_ERROR_NOT_SUPPORTED); }

COMMPOOL_NOT_SIMULATED(cuCtxGetLimit)
COMMPOOL_NOT_SIMULATED(cuCtxSetLimit)
COMMPOOL_NOT_SIMULATED(cuFuncGetAttribute)
COMMPOOL_NOT_SIMULATED(cuFuncSetAttribute)
COMMPOOL_NOT_SIMULATED(cuFuncSetCacheConfig)
COMMPOOL_NOT_SIMULATED(cuModuleGetFunction)
COMMPOOL_NOT_SIMULATED(cuModuleLoadData)
COMMPOOL_NOT_SIMULATED(cuModuleUnload)
COMMPOOL_NOT_SIMULATED(cuPointerGetAttribute)
