// The runtime's memory and copies.
#include "tests/sim/driver/memory.h"

#include <sys/mman.h>

#include <map>

#include "tests/sim/driver/core.h"
#include "tests/sim/runtime/runtime.h"

namespace commpool::sim {
namespace {

// The sizes of what cudaHostAlloc has given out. REQUIRES: the lock.
std::map<void*, std::size_t>& HostBlocks() { return Immortal<std::map<void*, std::size_t>>(); }

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return WithContext([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return WithDriver([&] {
    return EnterCuda("cudaPointerGetAttributes", [&] {
      *attributes = {.type = cudaMemoryTypeUnregistered, .hostPointer = const_cast<void*>(ptr)};
      if (IsPinned(ptr)) attributes->type = cudaMemoryTypeHost;
      if (const Mapping* mapping = FindMapping({AddressOf(ptr), 1})) {
        *attributes = {.type = cudaMemoryTypeDevice,
                       .device = DeviceOf(mapping->allocation->gpu()),
                       .devicePointer = const_cast<void*>(ptr)};
      }
    });
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return WithContext([&] {
    CUdeviceptr address = 0;
    const CUresult result = size == 0 ? CUDA_SUCCESS : cuMemAlloc(&address, size);
    *devPtr = reinterpret_cast<void*>(address);
    return result;
  });
}

// It waits for the card that the memory is on.
cudaError_t cudaFree(void* devPtr) {
  return WithContext([&] {
    if (devPtr == nullptr) return CUDA_SUCCESS;
    cudaPointerAttributes memory{};
    int current = 0;
    cudaPointerGetAttributes(&memory, devPtr);
    cudaGetDevice(&current);
    cudaSetDevice(memory.device);
    CUresult result = cuCtxSynchronize();
    if (result == CUDA_SUCCESS) result = cuMemFree(AddressOf(devPtr));
    cudaSetDevice(current);
    return result;
  });
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned int flags) {
  return WithContext([&] { return cuMemHostRegister(ptr, size, flags); });
}

cudaError_t cudaHostUnregister(void* ptr) {
  return WithContext([&] {
    const CUresult result = cuCtxSynchronize();
    return result == CUDA_SUCCESS ? cuMemHostUnregister(ptr) : result;
  });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int /*flags*/) {
  ++size;  // So that an empty block has an address too.
  // A hollow block may be larger than the machine's memory.
  *pHost = ::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pHost == MAP_FAILED) return Remember(cudaErrorMemoryAllocation);
  {
    const std::lock_guard lock(Lock());
    HostBlocks()[*pHost] = size;
  }
  return WithContext([&] { return Pin("cuMemHostAlloc", *pHost, size); });
}

cudaError_t cudaMallocHost(void** ptr, size_t size) { return cudaHostAlloc(ptr, size, 0); }

cudaError_t cudaFreeHost(void* ptr) {
  if (ptr == nullptr) return cudaSuccess;
  if (const cudaError_t error = cudaHostUnregister(ptr)) return error;
  const std::lock_guard lock(Lock());
  if (const auto block = HostBlocks().extract(ptr)) ::munmap(ptr, block.mapped());
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return WithContext([&] {
    return count == 0 ? CUDA_SUCCESS : cuMemcpyAsync(AddressOf(dst), AddressOf(src), count, stream);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int /*dstDevice*/, const void* src, int /*srcDevice*/,
                                size_t count, cudaStream_t stream) {
  return cudaMemcpyAsync(dst, src, count, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  return error == cudaSuccess ? cudaStreamSynchronize(nullptr) : error;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return WithContext([&] {
    return count == 0 ? CUDA_SUCCESS : cuMemsetD8Async(AddressOf(devPtr), value, count, stream);
  });
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}

}  // extern "C"
}  // namespace commpool::sim
