#include "client/src/memory/cuda_device.h"

#include <mutex>
#include <vector>

#include "client/src/base/process.h"
#include "common/cuda_driver.h"

namespace commpool::client {
namespace {

class CudaMapping final : public Mapping {
 public:
  CudaMapping(Bytes size, Bytes alignment) : size_(size) {
    COMMPOOL_CUDA(cuMemAddressReserve, &address_, size, alignment, 0, 0);
  }

  ~CudaMapping() override {
    if (mapped_) Cuda().cuMemUnmap(address_, size_);
    if (!retired_) Cuda().cuMemAddressFree(address_, size_);
  }

  void Map(const GpuAllocation& allocation, const std::vector<CUmemAccessDesc>& access) {
    COMMPOOL_CUDA(cuMemMap, address_, size_, 0, allocation.handle(), 0);
    mapped_ = true;
    COMMPOOL_CUDA(cuMemSetAccess, address_, size_, access.data(), access.size());
  }

  std::byte* data() const override { return reinterpret_cast<std::byte*>(address_); }
  void RetireAddresses() override { retired_ = true; }

 private:
  CUdeviceptr address_ = 0;
  Bytes size_;
  bool mapped_ = false;
  bool retired_ = false;
};

// As ncclMemAlloc grants it: NCCL reaches a rank in the same process by plain pointers.
std::vector<CUmemAccessDesc> AccessFor(CUdevice owner, CUmemAccess_flags flags) {
  int count = 0;
  COMMPOOL_CUDA(cuDeviceGetCount, &count);
  std::vector<CUmemAccessDesc> access;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    COMMPOOL_CUDA(cuDeviceGet, &device, ordinal);
    int reaches = 1;
    if (device != owner) COMMPOOL_CUDA(cuDeviceCanAccessPeer, &reaches, device, owner);
    if (reaches == 0) continue;
    CUmemAccessDesc& entry = access.emplace_back();
    entry.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    entry.location.id = device;
    entry.flags = flags;
  }
  return access;
}

}  // namespace

// Both fail only for a mode that does not exist.
RelaxedCapture::RelaxedCapture() { Cuda().cuThreadExchangeStreamCaptureMode(&mode_); }
RelaxedCapture::~RelaxedCapture() { Cuda().cuThreadExchangeStreamCaptureMode(&mode_); }

CudaDevice::Scope::Scope(const CudaDevice& device) {
  COMMPOOL_CUDA(cuCtxPushCurrent, device.context_);
}

CudaDevice::Scope::~Scope() {
  CUcontext popped = nullptr;
  Cuda().cuCtxPopCurrent(&popped);
}

CudaDevice::CudaDevice(int ordinal) : ordinal_(ordinal), gpu_(FindGpu(ordinal)) {
  COMMPOOL_CUDA(cuDevicePrimaryCtxRetain, &context_, gpu_.device);
  static std::once_flag watched;
  std::call_once(watched, WatchForExit);
}

CudaDevice::~CudaDevice() { Cuda().cuDevicePrimaryCtxRelease(gpu_.device); }

std::unique_ptr<Mapping> CudaDevice::Map(const GpuAllocation& allocation, Bytes size,
                                         Access access) const {
  auto mapping = std::make_unique<CudaMapping>(size, gpu_.granularity);
  mapping->Map(allocation,
               AccessFor(gpu_.device, access == Access::kWrite ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                               : CU_MEM_ACCESS_FLAGS_PROT_READ));
  return mapping;
}

bool CudaDevice::CanExport(const Mapping& mapping) const {
  const auto no_fork = HoldOffFork();  // A child would keep the probe's fd.
  return !ReexportRefusal(gpu_, GpuAllocation::Retain(mapping.data()));
}

}  // namespace commpool::client
