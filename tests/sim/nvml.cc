// The simulated libnvidia-ml.so.1. NVML's header is not among those that the build needs, so the
// few types and codes are spelled out from its documented ABI.
#include <cstdint>
#include <cstdio>
#include <functional>
#include <string_view>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/gpus.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

struct MemoryInfo {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

int initialisations = 0;

int EnterNvml(std::string_view function, const std::function<void()>& body) {
  return Enter(Library::kNvml, function, [&] {
    Require(initialisations > 0, kUninitialized, "NVML is not initialised");
    body();
  });
}

// A device's handle is its card's index plus one.
int GpuOf(void* device) {
  const auto value = reinterpret_cast<std::intptr_t>(device);
  Require(value >= 1 && value <= kGpus, kInvalidArgument, "no such device");
  return static_cast<int>(value - 1);
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  return Enter(Library::kNvml, __func__, [] { ++initialisations; });
}

int nvmlInit() { return nvmlInit_v2(); }

int nvmlDeviceGetCount_v2(unsigned int* count) {
  return EnterNvml(__func__, [&] { *count = kGpus; });
}

int nvmlDeviceGetHandleByIndex_v2(unsigned int index, void** device) {
  return EnterNvml(__func__, [&] {
    if (index >= kGpus) throw Refusal{kInvalidArgument};
    *device = reinterpret_cast<void*>(std::intptr_t{index} + 1);
  });
}

// A card's bus is its index plus one.
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) {
  const std::string_view text = id;
  return nvmlDeviceGetHandleByIndex_v2(text.at(text.rfind(':') - 1) - '1', device);
}

int nvmlDeviceGetUUID(void* device, char* uuid, unsigned int length) {
  return EnterNvml(__func__,
                   [&] { std::snprintf(uuid, length, "%s", UuidText(GpuOf(device)).c_str()); });
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return EnterNvml(__func__, [&] { *version = CUDA_VERSION; });
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned int* count) {
  return EnterNvml(__func__, [&] { *count = 0; });
}

// torch sets the answer to "no fabric" before it asks.
int nvmlDeviceGetGpuFabricInfoV() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }

int nvmlShutdown() {
  if (initialisations == 0) return kUninitialized;  // Callers shut down after a failed start too.
  return EnterNvml(__func__, [] { --initialisations; });
}

int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  return EnterNvml(__func__, [&] {
    int gpu = 0;
    while (gpu < kGpus && UuidText(gpu) != uuid) ++gpu;
    if (gpu == kGpus) throw Refusal{kNotFound};
    *device = reinterpret_cast<void*>(std::intptr_t{gpu} + 1);
  });
}

int nvmlDeviceGetMinorNumber(void* device, unsigned int* minor) {
  return EnterNvml(__func__, [&] { *minor = GpuOf(device); });
}

int nvmlDeviceGetMemoryInfo(void* device, MemoryInfo* memory) {
  return EnterNvml(__func__, [&] {
    const std::size_t used = UsedBytes(GpuOf(device));
    *memory = {.total = GpuBytes(), .free = GpuBytes() - used, .used = used};
  });
}

}  // extern "C"
}  // namespace commpool::sim
