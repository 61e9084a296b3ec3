#include "tests/sim/driver/devices.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <sstream>
#include <vector>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/costs.h"
#include "tests/sim/driver/gpus.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

struct Context {
  int references = 0;
  int residents = 0;
  bool kept_by_runtime = false;
  MemoryFd memory;  // Even if empty, it shows NVML that this process is on the card.
};

struct Devices {
  pid_t initialised_in = 0;
  std::vector<int> visible;
  std::array<Context, kGpus> contexts;
};

Devices& TheDevices() { return Immortal<Devices>(); }

// Not a vector, whose destructor would run before those of static objects that use the driver.
struct ContextStack {
  std::array<int, 32> gpus;
  std::size_t depth;
};
thread_local ContextStack stack;

// As in the real driver, the list ends at the first entry that names no card.
std::vector<int> VisibleGpus() {
  std::istringstream list{std::string(Setting("CUDA_VISIBLE_DEVICES", "0,1"))};
  std::vector<int> visible;
  for (std::string entry; std::getline(list, entry, ',');) {
    std::vector<int> named;
    for (int gpu = 0; gpu < kGpus; ++gpu) {
      if (entry == Cat(gpu) || (entry.starts_with("GPU-") && UuidText(gpu).starts_with(entry))) {
        named.push_back(gpu);
      }
    }
    if (named.size() != 1 || std::ranges::count(visible, named[0]) != 0) break;
    visible.push_back(named[0]);
  }
  return visible;
}

CUcontext HandleOf(int gpu) { return reinterpret_cast<CUcontext>(&TheDevices().contexts.at(gpu)); }

void PushContext(CUcontext context) {
  int gpu = 0;
  while (gpu < kGpus && HandleOf(gpu) != context) ++gpu;
  Require(gpu < kGpus && TheDevices().contexts.at(gpu).references > 0, CUDA_ERROR_INVALID_CONTEXT,
          "the context does not exist");
  stack.gpus.at(stack.depth) = gpu;
  ++stack.depth;
}

}  // namespace

CUresult EnterCuda(std::string_view function, const std::function<void()>& body) noexcept {
  return static_cast<CUresult>(Enter(Library::kCuda, function, [&] {
    Require(TheDevices().initialised_in == ::getpid(), CUDA_ERROR_NOT_INITIALIZED,
            "cuInit was not called, or was called before a fork");
    body();
  }));
}

int GpuOf(CUdevice device) {
  if (device < 0 || device >= std::ssize(TheDevices().visible))
    throw Refusal{CUDA_ERROR_INVALID_DEVICE};
  return TheDevices().visible[device];
}

CUdevice DeviceOf(int gpu) {
  const auto found = std::ranges::find(TheDevices().visible, gpu);
  return found == TheDevices().visible.end()
             ? -1
             : static_cast<int>(found - TheDevices().visible.begin());
}

int CurrentGpu() {
  Require(stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  const int gpu = stack.gpus.at(stack.depth - 1);
  Require(TheDevices().contexts.at(gpu).references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED,
          "this thread's context was destroyed");
  return gpu;
}

void UseDevice(std::optional<CUdevice> device) {
  if (!device && stack.depth > 0) return;
  const int gpu = GpuOf(device.value_or(0));
  bool& kept = TheDevices().contexts.at(gpu).kept_by_runtime;
  if (!kept) RetainContext(gpu);
  kept = true;
  if (stack.depth > 0) --stack.depth;
  PushContext(HandleOf(gpu));
}

void RetainContext(int gpu) {
  Context& context = TheDevices().contexts.at(gpu);
  if (context.references == 0) {
    context.memory = NewMemory(gpu, ContextBytes());
    ++Counter("contexts");
  }
  ++context.references;
}

void ReleaseContext(int gpu) {
  Context& context = TheDevices().contexts.at(gpu);
  Require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT, "the context was not retained");
  Require(context.references > 1 || context.residents == 0, CUDA_ERROR_INVALID_CONTEXT,
          "the context still has ", context.residents, " streams, events or allocations");
  if (--context.references > 0) return;
  context.memory = {};
  --Counter("contexts");
}

ContextResident::ContextResident(int gpu) : gpu_(gpu) { ++TheDevices().contexts[gpu_].residents; }
ContextResident::~ContextResident() { --TheDevices().contexts[gpu_].residents; }

// The functions below have C linkage, so they are the ones that cuda.h declares.
extern "C" {

CUresult cuInit(unsigned int Flags) {
  return static_cast<CUresult>(Enter(Library::kCuda, __func__, [&] {
    Require(Flags == 0, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    CheckSettings();
    TheCosts();
    if (TheDevices().initialised_in == ::getpid()) return;
    if (TheDevices().initialised_in != 0) throw Refusal{CUDA_ERROR_NOT_INITIALIZED};
    TheDevices().visible = VisibleGpus();
    if (TheDevices().visible.empty()) throw Refusal{CUDA_ERROR_NO_DEVICE};
    TheDevices().initialised_in = ::getpid();
  }));
}

CUresult cuDriverGetVersion(int* driverVersion) {
  return static_cast<CUresult>(
      Enter(Library::kCuda, __func__, [&] { *driverVersion = CUDA_VERSION; }));
}

CUresult cuGetErrorName(CUresult error, const char** pStr) {
#define NAME(code) \
  case code:       \
    *pStr = #code; \
    return CUDA_SUCCESS
  switch (error) {
    NAME(CUDA_SUCCESS);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NOT_INITIALIZED);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_DEVICE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_OPERATING_SYSTEM);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_ILLEGAL_STATE);
    NAME(CUDA_ERROR_NOT_READY);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_TIMEOUT);
    NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED);
    NAME(CUDA_ERROR_NOT_PERMITTED);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_SYSTEM_NOT_READY);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    NAME(CUDA_ERROR_CAPTURED_EVENT);
    NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE);
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_UNKNOWN);
    default:
      *pStr = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
#undef NAME
}

CUresult cuGetErrorString(CUresult error, const char** pStr) { return cuGetErrorName(error, pStr); }

CUresult cuDeviceGetCount(int* count) {
  return EnterCuda(__func__, [&] { *count = static_cast<int>(TheDevices().visible.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return EnterCuda(__func__, [&] { *device = DeviceOf(GpuOf(ordinal)); });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return EnterCuda(__func__, [&] {
    GpuOf(dev);
    switch (attrib) {
      case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *pi = 1;
        break;
      case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
        *pi = HasMulticast() ? 1 : 0;
        break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *pi = kComputeCapability;
        break;
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *pi = 132;
        break;
      default:
        *pi = 0;
    }
  });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  return EnterCuda(__func__, [&] { std::snprintf(name, len, "Simulated GPU %d", GpuOf(dev)); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice dev) {
  return EnterCuda(__func__, [&] { *uuid = Uuid(GpuOf(dev)); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice dev) {
  return EnterCuda(__func__, [&] {
    GpuOf(dev);
    *bytes = GpuBytes();
  });
}

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev, CUdevice peerDev) {
  return EnterCuda(__func__, [&] { *canAccessPeer = GpuOf(dev) != GpuOf(peerDev) ? 1 : 0; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return EnterCuda(__func__, [&] {
    RetainContext(GpuOf(dev));
    *pctx = HandleOf(GpuOf(dev));
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return EnterCuda(__func__, [&] { ReleaseContext(GpuOf(dev)); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int* flags, int* active) {
  return EnterCuda(__func__, [&] {
    *active = TheDevices().contexts.at(GpuOf(dev)).references > 0 ? 1 : 0;
    *flags = 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return EnterCuda(__func__, [&] { PushContext(ctx); });
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  return EnterCuda(__func__, [&] {
    Require(stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    --stack.depth;
    if (pctx != nullptr) *pctx = HandleOf(stack.gpus.at(stack.depth));
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  return EnterCuda(__func__, [&] {
    if (stack.depth > 0) --stack.depth;
    if (ctx != nullptr) PushContext(ctx);
  });
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  return EnterCuda(__func__, [&] {
    *pctx = stack.depth > 0 ? HandleOf(stack.gpus.at(stack.depth - 1)) : nullptr;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return EnterCuda(__func__, [&] {
    if (stack.depth == 0) throw Refusal{CUDA_ERROR_INVALID_CONTEXT};
    *device = DeviceOf(CurrentGpu());
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return EnterCuda(__func__, [&] {
    *free = GpuBytes() - UsedBytes(CurrentGpu());
    *total = GpuBytes();
  });
}

}  // extern "C"
}  // namespace commpool::sim
