#include "client/src/memory/cuda_device.h"

#include <mutex>

#include "client/src/base/process.h"
#include "common/cuda_driver.h"

namespace commpool::client {

// Both fail only for a mode that does not exist.
RelaxedCapture::RelaxedCapture(bool has_gpu) : has_gpu_(has_gpu) {
  if (has_gpu_) Cuda().cuThreadExchangeStreamCaptureMode(&mode_);
}

RelaxedCapture::~RelaxedCapture() {
  if (has_gpu_) Cuda().cuThreadExchangeStreamCaptureMode(&mode_);
}

CudaDevice::Scope::Scope(const CudaDevice& device) {
  COMMPOOL_CUDA(cuCtxPushCurrent, device.context_);
}

CudaDevice::Scope::~Scope() {
  CUcontext popped = nullptr;
  Cuda().cuCtxPopCurrent(&popped);
}

CudaDevice::CudaDevice(int ordinal) : ordinal_(ordinal), gpu_(FindGpu(ordinal)) {
  int count = 0;
  COMMPOOL_CUDA(cuDeviceGetCount, &count);
  for (int other = 0; other < count; ++other) {
    CUdevice device = 0;
    COMMPOOL_CUDA(cuDeviceGet, &device, other);
    int reaches = 1;
    if (device != gpu_.device) COMMPOOL_CUDA(cuDeviceCanAccessPeer, &reaches, device, gpu_.device);
    if (reaches != 0) reached_from_.push_back(device);
  }
  COMMPOOL_CUDA(cuDevicePrimaryCtxRetain, &context_, gpu_.device);
  static std::once_flag watched;
  std::call_once(watched, WatchForExit);
}

CudaDevice::~CudaDevice() { Cuda().cuDevicePrimaryCtxRelease(gpu_.device); }

bool CudaDevice::CanExport(std::byte* mapped) const {
  const auto no_fork = HoldOffFork();  // A child would keep the probe's fd.
  return !ReexportRefusal(gpu_, GpuAllocation::Retain(mapped));
}

void CudaDevice::Synchronize() const {
  const Scope scope(*this);
  CheckCuda(Cuda().cuCtxSynchronize(), "cuCtxSynchronize");
}

}  // namespace commpool::client
