#include "common/cuda_memory.h"

#include <fcntl.h>

#include <iomanip>
#include <sstream>

#include "common/cuda_driver.h"

namespace commpool {
namespace {

constexpr CUmemAllocationHandleType kFdHandle = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// A driver that is older than an attribute answers with an error, which means no.
bool Has(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return Cuda().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

CUmemAllocationProp Properties(CUdevice device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  properties.requestedHandleTypes = kFdHandle;
  properties.allocFlags.gpuDirectRDMACapable =
      Has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  return properties;
}

// Memory for fds and fabric handles, or nullopt if this process cannot have the second.
std::optional<CUmemGenericAllocationHandle> CreateForFabric(const Gpu& gpu, Bytes size) {
  if (!Has(gpu.device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) return std::nullopt;
  CUmemAllocationProp properties = gpu.properties;
  properties.requestedHandleTypes =
      static_cast<CUmemAllocationHandleType>(kFdHandle | CU_MEM_HANDLE_TYPE_FABRIC);
  CUmemGenericAllocationHandle handle = 0;
  const CUresult result = Cuda().cuMemCreate(&handle, size, &properties, 0);
  // An H100 advertises fabric handles, and refuses them if it has no IMEX channel.
  if (result == CUDA_ERROR_NOT_PERMITTED || result == CUDA_ERROR_NOT_SUPPORTED) return std::nullopt;
  CheckCuda(result, "cuMemCreate");
  return handle;
}

std::string FormatUuid(const CUuuid& uuid) {
  std::ostringstream text;
  text << "GPU" << std::hex << std::setfill('0');
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text << '-';
    text << std::setw(2) << (uuid.bytes[i] & 0xff);
  }
  return text.str();
}

}  // namespace

Gpu FindGpu(int ordinal) {
  int count = 0;
  COMMPOOL_CUDA(cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count) {
    throw Failure(Code::kNotFound, "no device cuda:", ordinal, ": this process sees ", count,
                  count == 1 ? " GPU" : " GPUs");
  }
  CUdevice device = 0;
  COMMPOOL_CUDA(cuDeviceGet, &device, ordinal);
  CUuuid uuid{};
  COMMPOOL_CUDA(cuDeviceGetUuid, &uuid, device);
  const CUmemAllocationProp properties = Properties(device);
  std::size_t granularity = 0;
  COMMPOOL_CUDA(cuMemGetAllocationGranularity, &granularity, &properties,
                CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  int node = -1;  // A driver that is older than the attribute leaves it so.
  Cuda().cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  return {device, FormatUuid(uuid), granularity, properties, node};
}

GpuAllocation GpuAllocation::Create(const Gpu& gpu, Bytes size) {
  if (const auto handle = CreateForFabric(gpu, size)) return GpuAllocation(*handle);
  return CreatePrivate(gpu, size);
}

GpuAllocation GpuAllocation::CreatePrivate(const Gpu& gpu, Bytes size) {
  CUmemGenericAllocationHandle handle = 0;
  COMMPOOL_CUDA(cuMemCreate, &handle, size, &gpu.properties, 0);
  return GpuAllocation(handle);
}

GpuAllocation GpuAllocation::Import(int fd) {
  CUmemGenericAllocationHandle handle = 0;
  // The driver takes the fd's value in place of a pointer.
  COMMPOOL_CUDA(cuMemImportFromShareableHandle, &handle,
                reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)), kFdHandle);
  return GpuAllocation(handle);
}

GpuAllocation GpuAllocation::Retain(void* address) {
  CUmemGenericAllocationHandle handle = 0;
  COMMPOOL_CUDA(cuMemRetainAllocationHandle, &handle, address);
  return GpuAllocation(handle);
}

// NOLINTNEXTLINE(bugprone-exception-escape): there is a handle only once the driver is loaded.
GpuAllocation::~GpuAllocation() {
  if (handle_) Cuda().cuMemRelease(*handle_);
}

Fd GpuAllocation::Export() const {
  int raw = -1;
  COMMPOOL_CUDA(cuMemExportToShareableHandle, &raw, *handle_, kFdHandle, 0);
  Fd fd(raw);
  CheckErrno(::fcntl(raw, F_SETFD, FD_CLOEXEC), "cannot mark an exported slab close-on-exec");
  return fd;
}

bool GpuAllocation::ExportsToFabric() const {
  CUmemFabricHandle exported{};
  return Cuda().cuMemExportToShareableHandle(&exported, *handle_, CU_MEM_HANDLE_TYPE_FABRIC, 0) ==
         CUDA_SUCCESS;
}

std::optional<std::string> ReexportRefusal(const Gpu& gpu, const GpuAllocation& imported) {
  try {
    imported.Export();
  } catch (const Failure& refusal) {
    return refusal.what();  // NVIDIA documents no code for it.
  }
  // This process may have an IMEX channel where the one that made the memory has none.
  const std::optional<CUmemGenericAllocationHandle> own = CreateForFabric(gpu, gpu.granularity);
  if (!own) return std::nullopt;
  COMMPOOL_CUDA(cuMemRelease, *own);
  if (imported.ExportsToFabric()) return std::nullopt;
  return "it cannot be exported as a fabric handle, which this process's own memory can";
}

}  // namespace commpool
