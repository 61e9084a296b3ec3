#include <dlfcn.h>

#include <array>

#include "common/cuda_driver.h"
#include "common/cuda_memory.h"
#include "daemon/log.h"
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
  GpuDevice(const Gpu& gpu, const std::filesystem::path& nodes) : Device(Describe(gpu)), gpu_(gpu) {
    try {
      node_ = std::filesystem::absolute(nodes / Cat("nvidia", MinorNumber(gpu.uuid)));
    } catch (const Failure& failure) {
      no_node_ = Cat("cannot use ", gpu.uuid, ": the daemon needs NVML to check who may, and ",
                     failure.what());
      Log(Level::kWarning, "clients ", no_node_);
    }
  }

  // The handle is dropped here, so the fd alone keeps the memory.
  Fd CreateSlab(Bytes size) const override { return GpuAllocation::Create(gpu_, size).Export(); }

  // All exported fds share one inode, and only a mapping, which needs a context, shows a size.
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
    if (node_.empty()) throw Failure(Code::kPermissionDenied, no_node_);
    return node_;
  }

 private:
  Gpu gpu_;
  std::filesystem::path node_;
  std::string no_node_;  // Why node_ is empty, if it is.
};

}  // namespace

Devices GpuDevices(const std::filesystem::path& nodes) {
  int count = 0;
  try {
    COMMPOOL_CUDA(cuDeviceGetCount, &count);
  } catch (const Failure& failure) {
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
