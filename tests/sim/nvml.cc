// The simulated libnvidia-ml.so.1. NVML's header is not among those that the build needs, so the
// few types and codes are spelled out from its documented ABI.
#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <string_view>
#include <utility>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/gpus.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kInsufficientSize = 7;
constexpr int kVersionMismatch = 25;

constexpr pid_t kBeyondAnyPid = 1 << 22;

struct MemoryInfo {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct MemoryInfoV2 {
  unsigned int version;
  unsigned long long total;
  unsigned long long reserved;
  unsigned long long free;
  unsigned long long used;
};

constexpr unsigned int kMemoryInfoV2 = sizeof(MemoryInfoV2) | 2U << 24;

struct ProcessInfo {
  unsigned int pid;
  unsigned long long used;
};

// That of the functions _v2 and _v3.
struct ProcessInfoV2 {
  unsigned int pid;
  unsigned long long used;
  unsigned int gpu_instance = ~0U;  // There is no MIG.
  unsigned int compute_instance = ~0U;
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

// `count` comes in as the room in `processes`, and goes out as the room that is needed.
template <typename Info>
void ListProcesses(void* device, unsigned int* count, Info* processes) {
  const std::map<pid_t, std::size_t> used = UsedBytesByProcess(GpuOf(device));
  if (count == nullptr || (*count > 0 && processes == nullptr)) throw Refusal{kInvalidArgument};
  if (std::exchange(*count, used.size()) < used.size()) throw Refusal{kInsufficientSize};
  const pid_t offset = HasForeignPids() ? kBeyondAnyPid : 0;
  for (const auto& [pid, bytes] : used)
    *processes++ = {static_cast<unsigned int>(pid + offset), bytes};
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  return Enter(Library::kNvml, __func__, [] { ++initialisations; });
}

int nvmlInit() { return nvmlInit_v2(); }
int nvmlInitWithFlags(unsigned int /*flags*/) { return nvmlInit_v2(); }

const char* nvmlErrorString(int /*result*/) { return "an error of the simulated NVML"; }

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

int nvmlDeviceGetIndex(void* device, unsigned int* index) {
  return EnterNvml(__func__, [&] { *index = GpuOf(device); });
}

// Without the card's index, or vLLM would warn that the cards are of different models.
int nvmlDeviceGetName(void* device, char* name, unsigned int length) {
  return EnterNvml(__func__, [&] {
    GpuOf(device);
    std::snprintf(name, length, "Simulated GPU");
  });
}

int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int* minor) {
  return EnterNvml(__func__, [&] {
    GpuOf(device);
    *major = kComputeCapability;
    *minor = 0;
  });
}

// The first branch that has CUDA 13.
int nvmlSystemGetDriverVersion(char* version, unsigned int length) {
  return EnterNvml(__func__, [&] { std::snprintf(version, length, "580.0"); });
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return EnterNvml(__func__, [&] { *version = CUDA_VERSION; });
}

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned int* count, ProcessInfo* infos) {
  return EnterNvml(__func__, [&] { ListProcesses(device, count, infos); });
}

int nvmlDeviceGetComputeRunningProcesses_v2(void* device, unsigned int* count,
                                            ProcessInfoV2* infos) {
  return EnterNvml(__func__, [&] { ListProcesses(device, count, infos); });
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* device, unsigned int* count,
                                            ProcessInfoV2* infos) {
  return nvmlDeviceGetComputeRunningProcesses_v2(device, count, infos);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void* /*device*/, unsigned int* count,
                                             ProcessInfoV2* /*infos*/) {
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

int nvmlDeviceGetMemoryInfo_v2(void* device, MemoryInfoV2* memory) {
  return EnterNvml(__func__, [&] {
    if (memory->version != kMemoryInfoV2) throw Refusal{kVersionMismatch};
    const std::size_t used = UsedBytes(GpuOf(device));
    *memory = {
        .version = kMemoryInfoV2, .total = GpuBytes(), .free = GpuBytes() - used, .used = used};
  });
}

}  // extern "C"
}  // namespace commpool::sim
