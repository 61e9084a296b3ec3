// ncclMemAlloc, from the driver's calls as NCCL makes it.
#include "common/bytes.h"
#include "tests/sim/nccl/communicator.h"

namespace commpool::sim {

extern "C" {

ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED};
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const ncclResult_t result = EnterNccl(__func__, [&] {
    InDriver([] { UseDevice(); });
    properties.location.id = DeviceOf(CurrentGpu());
    properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | NcclHandleType());
  });
  if (result != ncclSuccess) return result;
  size = RoundUp(size, kGranularity);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  const bool made = cuMemCreate(&handle, size, &properties, 0) == CUDA_SUCCESS &&
                    cuMemAddressReserve(&address, size, 0, 0, 0) == CUDA_SUCCESS &&
                    cuMemMap(address, size, 0, handle, 0) == CUDA_SUCCESS &&
                    cuMemSetAccess(address, size, &access, 1) == CUDA_SUCCESS &&
                    cuMemRelease(handle) == CUDA_SUCCESS;
  *ptr = reinterpret_cast<void*>(address);
  return made ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* ptr) {
  const auto address = reinterpret_cast<CUdeviceptr>(ptr);
  std::size_t size = 0;
  const bool freed = EnterNccl(__func__, [] { InDriver([] { UseDevice(); }); }) == ncclSuccess &&
                     cuMemGetAddressRange(nullptr, &size, address) == CUDA_SUCCESS &&
                     cuCtxSynchronize() == CUDA_SUCCESS &&
                     cuMemUnmap(address, size) == CUDA_SUCCESS &&
                     cuMemAddressFree(address, size) == CUDA_SUCCESS;
  return freed ? ncclSuccess : ncclUnhandledCudaError;
}

}  // extern "C"
}  // namespace commpool::sim
