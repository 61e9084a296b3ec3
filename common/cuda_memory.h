// GPU memory that NCCL can register and that can cross processes as an fd. Nothing here needs a
// CUDA context, which would cost the daemon about 500 MB on each GPU.
#pragma once

#include <cuda.h>

#include <optional>
#include <string>

#include "common/bytes.h"
#include "common/posix.h"

namespace commpool {

struct Gpu {
  CUdevice device;
  std::string uuid;   // "GPU-5f3a...", as nvidia-smi prints it. The name of its pool.
  Bytes granularity;  // Of allocations and of their addresses.
  CUmemAllocationProp properties;
  int numa_node;  // The nearest of the host's, or -1.
};

// Throws kNotFound if this process has no such GPU.
Gpu FindGpu(int ordinal);

// Owns one reference to a physical allocation. The memory lives while any handle, mapping or
// exported fd does.
class GpuAllocation {
 public:
  // Allocates with the properties that ncclMemAlloc uses.
  // REQUIRES: `size` is a multiple of the granularity.
  static GpuAllocation Create(const Gpu& gpu, Bytes size);
  // The same for memory that never leaves this process, and so needs no fabric handle.
  static GpuAllocation CreatePrivate(const Gpu& gpu, Bytes size);
  // The caller keeps `fd`.
  static GpuAllocation Import(int fd);
  // The allocation that is mapped at `address`.
  static GpuAllocation Retain(void* address);

  GpuAllocation(GpuAllocation&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~GpuAllocation();

  CUmemGenericAllocationHandle handle() const { return *handle_; }

  // A new close-on-exec fd for the allocation.
  Fd Export() const;

  // Whether the driver exports it as a fabric handle, as NCCL asks it to on multi-node NVLink.
  bool ExportsToFabric() const;

 private:
  explicit GpuAllocation(CUmemGenericAllocationHandle handle) : handle_(handle) {}

  std::optional<CUmemGenericAllocationHandle> handle_;
};

// The re-export probe. NCCL exports a registered buffer to its peers, and a window registration
// hangs if the driver refuses. Returns why `imported`, which is on `gpu`, cannot be exported in
// every way that this process's own memory can, or nullopt if it can.
std::optional<std::string> ReexportRefusal(const Gpu& gpu, const GpuAllocation& imported);

}  // namespace commpool
