#include "tests/support/gpu.h"

namespace commpool::testing {

const MoreCudaCalls& MoreCuda() {
  static const MoreCudaCalls calls;
  return calls;
}

int GpuCount() {
  int count = 0;
  COMMPOOL_CUDA(cuDeviceGetCount, &count);
  return count;
}

Context::Scope::Scope(const Context& context) { COMMPOOL_CUDA(cuCtxPushCurrent, context.handle_); }

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  Cuda().cuCtxPopCurrent(&popped);
}

Context::Context(int ordinal) : gpu_(FindGpu(ordinal)) {
  COMMPOOL_CUDA(cuDevicePrimaryCtxRetain, &handle_, gpu_.device);
}

Context::~Context() { Cuda().cuDevicePrimaryCtxRelease(gpu_.device); }

Stream::Stream(const Context& context) : context_(context) {
  const Context::Scope scope(context_);
  COMMPOOL_CUDA(cuStreamCreate, &handle_, CU_STREAM_NON_BLOCKING);
}

Stream::~Stream() { Cuda().cuStreamDestroy(handle_); }

void Stream::Fill(void* to, std::size_t size, std::uint8_t value) const {
  const Context::Scope scope(context_);
  COMMPOOL_CUDA(cuMemsetD8Async, Address(to), value, size, handle_);
}

void Stream::Copy(void* to, const void* from, std::size_t size) const {
  const Context::Scope scope(context_);
  CheckCuda(MoreCuda().cuMemcpyDtoDAsync(Address(to), Address(from), size, handle_),
            "cuMemcpyDtoDAsync");
}

void Stream::Synchronize() const {
  const Context::Scope scope(context_);
  COMMPOOL_CUDA(cuStreamSynchronize, handle_);
}

void Stream::WriteBytes(void* to, std::span<const std::byte> bytes) const {
  const Context::Scope scope(context_);
  COMMPOOL_CUDA(cuMemcpyHtoDAsync, Address(to), bytes.data(), bytes.size(), handle_);
}

void Stream::ReadBytes(std::span<std::byte> bytes, const void* from) const {
  const Context::Scope scope(context_);
  COMMPOOL_CUDA(cuMemcpyDtoHAsync, bytes.data(), Address(from), bytes.size(), handle_);
  Synchronize();
}

DeviceMapping::DeviceMapping(const Gpu& gpu, const GpuAllocation& allocation, std::size_t size,
                             CUmemAccess_flags access)
    : size_(size) {
  COMMPOOL_CUDA(cuMemAddressReserve, &address_, size, gpu.granularity, 0, 0);
  COMMPOOL_CUDA(cuMemMap, address_, size, 0, allocation.handle(), 0);
  const CUmemAccessDesc description{{CU_MEM_LOCATION_TYPE_DEVICE, gpu.device}, access};
  COMMPOOL_CUDA(cuMemSetAccess, address_, size, &description, 1);
}

DeviceMapping::~DeviceMapping() {
  Cuda().cuMemUnmap(address_, size_);
  Cuda().cuMemAddressFree(address_, size_);
}

}  // namespace commpool::testing
