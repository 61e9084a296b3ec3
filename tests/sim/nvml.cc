// The simulated libnvidia-ml.so.1. NVML's header is not among those that the build needs, so the
// few types and codes are spelled out from its documented ABI.
#include <cstdint>
#include <functional>
#include <string_view>

#include "tests/sim/core.h"
#include "tests/sim/gpus.h"

namespace commpool::sim {
namespace {

constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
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

int nvmlShutdown() {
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
    *memory = {.total = TotalBytes(), .free = TotalBytes() - used, .used = used};
  });
}

}  // extern "C"
}  // namespace commpool::sim
