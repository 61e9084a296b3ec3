#include <dlfcn.h>

#include <array>
#include <optional>

#include "common/cuda_driver.h"
#include "common/cuda_memory.h"
#include "common/mutex.h"
#include "daemon/base/log.h"
#include "daemon/slabs/device.h"

namespace commpool::daemon {
namespace {

// The N of /dev/nvidiaN. CUDA does not tell it, and it is not the ordinal. The prototypes are
// spelled out because nvml.h comes only with the full toolkit.
unsigned MinorNumber(const std::string& uuid) {
  void* nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (nvml == nullptr) throw Failure(Code::kNotFound, ::dlerror());
  const auto call = [nvml]<typename... Args>(const char* name, Args... args) {
    if (const int result = FindSymbol<int (*)(Args...)>(nvml, name)(args...); result != 0) {
      throw Failure(Code::kInternal, name, " failed with NVML error ", result);
    }
  };
  void* device = nullptr;
  unsigned minor = 0;
  call("nvmlInit_v2");
  call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device);
  call("nvmlDeviceGetMinorNumber", device, &minor);
  return minor;
}

DeviceInfo Describe(const Gpu& gpu) {
  std::array<char, 256> model{};
  COMMPOOL_CUDA(cuDeviceGetName, model.data(), static_cast<int>(model.size() - 1), gpu.device);
  std::size_t total = 0;
  COMMPOOL_CUDA(cuDeviceTotalMem, &total, gpu.device);
  return {gpu.uuid, model.data(), total, gpu.granularity, /*is_gpu=*/true};
}

class GpuDevice final : public Device {
 public:
  GpuDevice(const Gpu& gpu, const std::filesystem::path& nodes)
      : Device(Describe(gpu)), gpu_(gpu), nodes_(std::filesystem::absolute(nodes)) {
    try {
      Node();
    } catch (const Failure& failure) {
      Log(Level::kWarning, "for now, clients ", failure.what());
    }
  }

  // The handle is dropped here, so the fd alone keeps the memory.
  Fd CreateSlab(Bytes size) const override { return GpuAllocation::Create(gpu_, size).Export(); }

  // All exported fds share one inode, and the driver tells an imported allocation's size to nobody.
  Fd Recognize(Fd fd, Bytes /*size*/, std::uint64_t /*inode*/) const override {
    CUmemAllocationProp properties{};
    try {
      COMMPOOL_CUDA(cuMemGetAllocationPropertiesFromHandle, &properties,
                    GpuAllocation::Import(fd.get()).handle());
    } catch (const Failure& failure) {
      throw Failure(Code::kInvalidArgument,
                    "the driver does not take the fd for GPU memory: ", failure.what());
    }
    if (properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        properties.location.id != gpu_.device) {
      throw Failure(Code::kInvalidArgument, "the fd is of memory that is not on ", gpu_.uuid);
    }
    return fd;
  }

  // NVML may come up after the daemon, so it is asked until it has answered.
  std::filesystem::path Node() const override {
    const MutexLock lock(mutex_);
    try {
      if (!minor_) minor_ = MinorNumber(gpu_.uuid);
    } catch (const Failure& failure) {
      throw Failure(Code::kPermissionDenied, "cannot use ", gpu_.uuid,
                    ": the daemon needs NVML to check who may, and ", failure.what(), ".")
          .WithAdvice("If this is a MIG instance, commpool does not support those.");
    }
    return nodes_ / Cat("nvidia", *minor_);
  }

 private:
  const Gpu gpu_;
  const std::filesystem::path nodes_;
  mutable Mutex mutex_;
  mutable std::optional<unsigned> minor_ COMMPOOL_GUARDED_BY(mutex_);
};

}  // namespace

Devices GpuDevices(const std::filesystem::path& nodes) {
  int count = 0;
  try {
    COMMPOOL_CUDA(cuDeviceGetCount, &count);
  } catch (const Failure& failure) {
    if (failure.code() == Code::kUnavailable) throw;
    Log(Level::kInfo, "serving host memory only: ", failure.what());
  }
  Devices devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    try {
      devices.push_back(std::make_unique<GpuDevice>(FindGpu(ordinal), nodes));
    } catch (const Failure& failure) {
      Log(Level::kWarning, "no pool for cuda:", ordinal, ": ", failure.what());
    }
  }
  return devices;
}

}  // namespace commpool::daemon
