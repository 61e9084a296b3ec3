#include "client/src/memory/backing.h"

#include <sys/mman.h>

#include <vector>

#include "client/src/base/process.h"
#include "common/cuda_driver.h"

namespace commpool::client {

Backing::Backing(AddressRange& range, Bytes offset, Bytes size, const Source& source)
    : range_(range), data_(range.Take(offset, size)), size_(size), access_(source.access) {
  try {
    if (source.gpu == nullptr) {
      MapOnHost(source);
    } else if (const CudaDevice::Scope scope(*source.gpu); source.allocation != nullptr) {
      MapOnGpu(*source.gpu, *source.allocation);
    } else {
      MapOnGpu(*source.gpu, GpuAllocation::Import(source.fd));
    }
  } catch (...) {
    Unmap();
    throw;
  }
}

// Touching the pages here charges them to this process's cgroup, not the daemon's. A read fault
// maps many pages at once and, on shared memory, leaves them writable. Before Linux 5.14 this is
// EINVAL, and the pages come in on first use.
void Backing::Fill(Bytes offset, Bytes size) {
  if (range_.on_gpu()) return;
  if (::madvise(data_ + offset, size, MADV_POPULATE_READ) < 0 && errno != EINVAL) {
    throw ErrnoFailure(errno == EFAULT ? ENOMEM : errno, "cannot fill a slab of ",
                       FormatBytes(size_));
  }
}

void Backing::SetInherited(bool inherited) noexcept {
  ::madvise(data_, size_, inherited ? MADV_DOFORK : MADV_DONTFORK);
}

void Backing::Revert(Bytes offset, Bytes size) noexcept {
  if (!range_.on_gpu() && access_ == Access::kRead) ::madvise(data_ + offset, size, MADV_DONTNEED);
}

void Backing::MapOnGpu(const CudaDevice& gpu, const GpuAllocation& allocation) {
  std::vector<CUmemAccessDesc> access;
  for (const CUdevice device : gpu.reached_from()) {
    access.push_back({.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                      .flags = access_ == Access::kWrite ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                         : CU_MEM_ACCESS_FLAGS_PROT_READ});
  }
  const auto address = reinterpret_cast<CUdeviceptr>(data_);
  COMMPOOL_CUDA(cuMemMap, address, size_, 0, allocation.handle(), 0);
  mapped_ = true;
  COMMPOOL_CUDA(cuMemSetAccess, address, size_, access.data(), access.size());
}

void Backing::MapOnHost(const Source& source) {
  const auto no_fork = HoldOffFork();
  const bool writes = access_ == Access::kWrite;
  const int protection = writes || !source.shared ? PROT_READ | PROT_WRITE : PROT_READ;
  int flags = writes || source.shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
  if (source.anonymous) flags = MAP_PRIVATE | MAP_ANONYMOUS;
  mapped_ = true;  // Even a MAP_FIXED that fails may have removed what was there.
  if (::mmap(data_, size_, protection, flags | MAP_FIXED, source.fd, 0) == MAP_FAILED) {
    throw ErrnoFailure(errno, "cannot map a slab of ", FormatBytes(size_));
  }
  if (source.anonymous || source.inherited) return;
  CheckErrno(::madvise(data_, size_, MADV_DONTFORK), "cannot hide a slab from forked children");
}

void Backing::Unmap() noexcept {
  range_.Give(data_);
  if (!mapped_) return;
  if (range_.on_gpu()) {
    Cuda().cuMemUnmap(reinterpret_cast<CUdeviceptr>(data_), size_);
    return;
  }
  // Not munmap, after which another thread could take the hole.
  const auto no_fork = HoldOffFork();
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  // If this fails the memory stays until the range goes, or another backing replaces it.
  if (::mmap(data_, size_, PROT_NONE, kFlags, -1, 0) != MAP_FAILED)
    ::madvise(data_, size_, MADV_DONTFORK);
}

}  // namespace commpool::client
