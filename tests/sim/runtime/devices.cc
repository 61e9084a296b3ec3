// The runtime's errors and devices.
#include "tests/sim/driver/devices.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <string_view>
#include <utility>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/gpus.h"
#include "tests/sim/runtime/runtime.h"

namespace commpool::sim {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

int MissingEntryPoint() {
  return NotSimulated("a function from cudaGetDriverEntryPoint", CUDA_ERROR_NOT_SUPPORTED);
}

// Through the driver's own functions, where a preloaded library can see it. It keeps each context.
CUresult MakeCurrent(int device) {
  static std::array<std::atomic<CUcontext>, kGpus> kept{};
  CUcontext context = device >= 0 && device < kGpus ? kept.at(device).load() : nullptr;
  if (context == nullptr) {
    if (const CUresult result = cuDevicePrimaryCtxRetain(&context, device)) return result;
    kept.at(device) = context;
  }
  return cuCtxSetCurrent(context);
}

}  // namespace

cudaError_t Remember(int result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

cudaError_t WithDriver(const std::function<CUresult()>& call) {
  static const CUresult initialised = cuInit(0);
  return Remember(initialised == CUDA_SUCCESS ? call() : initialised);
}

cudaError_t WithContext(const std::function<CUresult()>& call) {
  return WithDriver([&] {
    CUcontext context = nullptr;
    CUresult result = cuCtxGetCurrent(&context);
    if (result == CUDA_SUCCESS && context == nullptr) result = MakeCurrent(0);
    return result == CUDA_SUCCESS ? call() : result;
  });
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  const char* name = nullptr;
  return cuGetErrorName(static_cast<CUresult>(error), &name) == CUDA_SUCCESS ? name : "unknown";
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : cudaGetErrorName(error);
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  return Remember(cuDriverGetVersion(driverVersion));
}

cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  *runtimeVersion = CUDART_VERSION;
  return cudaSuccess;
}

// torch looks up many functions at once, and fails if one is missing, whether it needs it or not.
// Only those for logs are optional.
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned int /*cudaVersion*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *funcPtr = ::dlsym(driver, Cat(symbol, "_v2").c_str());
  if (*funcPtr == nullptr) *funcPtr = ::dlsym(driver, symbol);
  if (*funcPtr == nullptr && !std::string_view(symbol).starts_with("cuLogs")) {
    *funcPtr = reinterpret_cast<void*>(MissingEntryPoint);
  }
  if (driverStatus != nullptr) {
    *driverStatus =
        *funcPtr != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return WithDriver([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaGetDevice(int* device) {
  return WithDriver([&] {
    *device = 0;
    const CUresult result = cuCtxGetDevice(device);
    return result == CUDA_ERROR_INVALID_CONTEXT ? CUDA_SUCCESS : result;
  });
}

cudaError_t cudaSetDevice(int device) {
  return WithDriver([&] { return MakeCurrent(device); });
}

// The figures are an H100's.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return WithDriver([&] {
    *prop = {};
    if (const CUresult result = cuDeviceGetName(prop->name, sizeof prop->name, device)) {
      return result;
    }
    cuDeviceGetUuid(&prop->uuid, device);
    cuDeviceTotalMem(&prop->totalGlobalMem, device);
    cuDeviceGetAttribute(&prop->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    cuDeviceGetAttribute(&prop->multiProcessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                         device);
    prop->warpSize = 32;
    prop->maxThreadsPerBlock = 1024;
    prop->maxThreadsPerMultiProcessor = 2048;
    prop->regsPerMultiprocessor = 65536;
    prop->sharedMemPerBlock = 48 << 10;
    prop->unifiedAddressing = 1;
    return EnterCuda("cudaGetDeviceProperties", [&] { prop->pciBusID = GpuOf(device) + 1; });
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return WithDriver(
      [&] { return cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attr), device); });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  cudaDeviceProp properties{};
  const cudaError_t error = cudaGetDeviceProperties(&properties, device);
  std::snprintf(pciBusId, len, "0000:%02x:00.0", properties.pciBusID);
  return error;
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  return WithDriver([&] { return cuDeviceCanAccessPeer(canAccessPeer, device, peerDevice); });
}

// Copies reach every card already, and no kernel is given another card's memory.
cudaError_t cudaDeviceEnablePeerAccess(int /*peerDevice*/, unsigned int /*flags*/) {
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return WithContext(cuCtxSynchronize); }

}  // extern "C"
}  // namespace commpool::sim
