#include "client/src/memory/address_range.h"

#include <sys/mman.h>

#include "client/src/base/process.h"
#include "common/check.h"
#include "common/cuda_driver.h"

namespace commpool::client {

AddressRange::AddressRange(const CudaDevice* gpu, Bytes size)
    : size_(size), on_gpu_(gpu != nullptr) {
  if (on_gpu_) {
    const CudaDevice::Scope scope(*gpu);
    CUdeviceptr address = 0;
    COMMPOOL_CUDA(cuMemAddressReserve, &address, size, gpu->gpu().granularity, 0, 0);
    data_ = reinterpret_cast<std::byte*>(address);
    return;
  }
  const auto no_fork = HoldOffFork();
  void* data = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw ErrnoFailure(errno, "cannot map a slab of ", FormatBytes(size));
  if (::madvise(data, size, MADV_DONTFORK) < 0) {
    const int error = errno;
    ::munmap(data, size);
    throw ErrnoFailure(error, "cannot hide a slab from forked children");
  }
  data_ = static_cast<std::byte*>(data);
}

AddressRange::~AddressRange() {
  COMMPOOL_CHECK(backed_.empty());
  if (quarantined_) return;
  if (on_gpu_) {
    Cuda().cuMemAddressFree(reinterpret_cast<CUdeviceptr>(data_), size_);
  } else {
    ::munmap(data_, size_);
  }
}

std::byte* AddressRange::Take(Bytes offset, Bytes size) {
  COMMPOOL_CHECK(!quarantined_, "NCCL may still know these addresses");
  const auto after = backed_.lower_bound(offset);
  const Bytes free_from = after == backed_.begin() ? 0 : std::prev(after)->second;
  const Bytes free_to = after == backed_.end() ? size_ : after->first;
  COMMPOOL_CHECK(free_from <= offset && offset + size <= free_to, size, " bytes at offset ", offset,
                 " are not free");
  backed_.emplace(offset, offset + size);
  return data_ + offset;
}

void AddressRange::Give(const std::byte* data) { backed_.erase(data - data_); }

}  // namespace commpool::client
