// The CUDA driver, loaded at run time so that one build runs with or without a GPU.
#pragma once

#include <cuda.h>

#include "common/dynamic_library.h"

namespace commpool {

struct CudaDriver {
  void* library;

  COMMPOOL_BIND(cuInit);
  COMMPOOL_BIND(cuDriverGetVersion);
  COMMPOOL_BIND(cuGetErrorName);

  COMMPOOL_BIND(cuDeviceGetCount);
  COMMPOOL_BIND(cuDeviceGet);
  COMMPOOL_BIND(cuDeviceGetAttribute);
  COMMPOOL_BIND(cuDeviceGetName);
  COMMPOOL_BIND(cuDeviceGetUuid);
  COMMPOOL_BIND(cuDeviceTotalMem);
  COMMPOOL_BIND(cuDeviceCanAccessPeer);

  COMMPOOL_BIND(cuDevicePrimaryCtxRetain);
  COMMPOOL_BIND(cuDevicePrimaryCtxRelease);
  COMMPOOL_BIND(cuCtxPushCurrent);
  COMMPOOL_BIND(cuCtxPopCurrent);
  COMMPOOL_BIND(cuCtxSynchronize);

  COMMPOOL_BIND(cuMemGetAllocationGranularity);
  COMMPOOL_BIND(cuMemCreate);
  COMMPOOL_BIND(cuMemRelease);
  COMMPOOL_BIND(cuMemExportToShareableHandle);
  COMMPOOL_BIND(cuMemImportFromShareableHandle);
  COMMPOOL_BIND(cuMemGetAllocationPropertiesFromHandle);
  COMMPOOL_BIND(cuMemRetainAllocationHandle);
  COMMPOOL_BIND(cuMemAddressReserve);
  COMMPOOL_BIND(cuMemAddressFree);
  COMMPOOL_BIND(cuMemMap);
  COMMPOOL_BIND(cuMemUnmap);
  COMMPOOL_BIND(cuMemSetAccess);

  COMMPOOL_BIND(cuMemAlloc);
  COMMPOOL_BIND(cuMemFree);
  COMMPOOL_BIND(cuMemHostRegister);
  COMMPOOL_BIND(cuMemHostUnregister);
  COMMPOOL_BIND(cuMemsetD8Async);
  COMMPOOL_BIND(cuMemcpyHtoDAsync);
  COMMPOOL_BIND(cuMemcpyDtoHAsync);

  COMMPOOL_BIND(cuStreamCreate);
  COMMPOOL_BIND(cuStreamDestroy);
  COMMPOOL_BIND(cuStreamQuery);
  COMMPOOL_BIND(cuStreamSynchronize);
  COMMPOOL_BIND(cuStreamWaitEvent);
  COMMPOOL_BIND(cuStreamIsCapturing);
  COMMPOOL_BIND(cuThreadExchangeStreamCaptureMode);
  COMMPOOL_BIND(cuEventCreate);
  COMMPOOL_BIND(cuEventDestroy);
  COMMPOOL_BIND(cuEventRecord);
  COMMPOOL_BIND(cuEventQuery);
  COMMPOOL_BIND(cuEventSynchronize);
};

// Loads libcuda.so.1 and calls cuInit, once. That creates no context. Throws kNotFound where there
// is no driver or no GPU, and kUnavailable where the GPUs are not ready yet. Thread-safe.
const CudaDriver& Cuda();

// Throws unless `result` is CUDA_SUCCESS: kOutOfMemory where it says so, otherwise kInternal.
void CheckCuda(CUresult result, const char* call);

}  // namespace commpool

// Calls a driver function and throws if it fails: COMMPOOL_CUDA(cuMemMap, address, size, ...).
#define COMMPOOL_CUDA(name, ...) ::commpool::CheckCuda(::commpool::Cuda().name(__VA_ARGS__), #name)
