#include <array>
#include <optional>

#include "common/cuda_driver.h"
#include "common/cuda_memory.h"
#include "common/mutex.h"
#include "daemon/base/log.h"
#include "daemon/slabs/device.h"
#include "daemon/slabs/nvml.h"

namespace commpool::daemon {
namespace {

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

  std::filesystem::path Node() const override {
    const MutexLock lock(mutex_);
    try {
      if (!minor_) minor_ = LoadNvml().MinorNumber();
    } catch (const Failure& failure) {
      throw Failure(Code::kPermissionDenied, "cannot use ", gpu_.uuid,
                    ": the daemon needs NVML to check who may, and ", failure.what(), ".")
          .WithAdvice("If this is a MIG instance, commpool does not support those.");
    }
    return nodes_ / Cat("nvidia", *minor_);
  }

  CardReading Read() const override {
    const auto load = [this] {
      const MutexLock lock(mutex_);
      return LoadNvml();
    };
    return load().Read();
  }

 private:
  // NVML may come up after the daemon, so it is asked until it has answered.
  Nvml LoadNvml() const COMMPOOL_REQUIRES(mutex_) {
    if (!nvml_) nvml_ = Nvml(gpu_.uuid);
    return *nvml_;
  }

  const Gpu gpu_;
  const std::filesystem::path nodes_;
  mutable Mutex mutex_;
  mutable std::optional<Nvml> nvml_ COMMPOOL_GUARDED_BY(mutex_);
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
