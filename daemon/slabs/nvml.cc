#include "daemon/slabs/nvml.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "common/dynamic_library.h"
#include "daemon/base/process_info.h"

namespace commpool::daemon {
namespace {

// These are spelled out because nvml.h comes only with the full toolkit.
constexpr int kNvmlInsufficientSize = 7;
constexpr unsigned long long kNvmlNotAvailable = ~0ULL;

struct NvmlMemory {
  unsigned version = sizeof(NvmlMemory) | 2U << 24;
  unsigned long long total = 0;
  unsigned long long reserved = 0;
  unsigned long long free = 0;
  unsigned long long used = 0;
};

struct NvmlProcess {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance;
  unsigned compute_instance;
};

void CheckNvml(const char* name, int result) {
  if (result != 0) throw Failure(Code::kInternal, name, " failed with NVML error ", result);
}

}  // namespace

template <typename... Arguments>
int Nvml::Try(const char* name, Arguments... arguments) const {
  return FindSymbol<int (*)(Arguments...)>(library_, name)(arguments...);
}

template <typename... Arguments>
void Nvml::Call(const char* name, Arguments... arguments) const {
  CheckNvml(name, Try(name, arguments...));
}

Nvml::Nvml(const std::string& uuid)
    : library_(::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL)) {
  if (library_ == nullptr) throw Failure(Code::kNotFound, ::dlerror());
  Call("nvmlInit_v2");
  Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device_);
}

unsigned Nvml::MinorNumber() const {
  unsigned minor = 0;
  Call("nvmlDeviceGetMinorNumber", device_, &minor);
  return minor;
}

// A process that both computes and draws is in both lists, with all of its memory.
std::map<int, Bytes> Nvml::UsedByProcess() const {
  std::map<int, Bytes> used;
  for (const char* list :
       {"nvmlDeviceGetComputeRunningProcesses_v3", "nvmlDeviceGetGraphicsRunningProcesses_v3"}) {
    std::vector<NvmlProcess> processes(64);
    auto count = static_cast<unsigned>(processes.size());
    int result = Try(list, device_, &count, processes.data());
    if (result == kNvmlInsufficientSize) {
      processes.resize(count *= 2);
      result = Try(list, device_, &count, processes.data());
    }
    CheckNvml(list, result);
    processes.resize(count);
    for (const NvmlProcess& process : processes) {
      if (process.used == kNvmlNotAvailable)
        throw Failure(Code::kUnsupported, "NVML does not say how much each process uses");
      Bytes& bytes = used[static_cast<int>(process.pid)];
      bytes = std::max<Bytes>(bytes, process.used);
    }
  }
  used.erase(::getpid());
  return used;
}

CardReading Nvml::Read() const {
  NvmlMemory memory;
  Call("nvmlDeviceGetMemoryInfo_v2", device_, &memory);
  CardReading reading{.capacity = memory.used + memory.free, .used = memory.used};
  std::vector<int> missing;
  for (const auto& [pid, used] : UsedByProcess()) {
    if (const std::optional<ProcessInfo> info = DescribeProcess(pid)) {
      reading.processes.push_back({pid, used, info->command, info->uid, info->age});
    } else {
      missing.push_back(pid);
    }
  }
  if (missing.empty()) return reading;
  // One that is still listed has not just ended. So these are pids of another namespace, and even
  // those that were found may be of other processes.
  const std::map<int, Bytes> again = UsedByProcess();
  const auto unseen = std::ranges::find_if(missing, [&](int pid) { return again.contains(pid); });
  if (unseen != missing.end()) {
    reading.processes.clear();
    reading.trouble = Cat("NVML lists pid ", *unseen, ", which the daemon cannot see");
  }
  return reading;
}

}  // namespace commpool::daemon
