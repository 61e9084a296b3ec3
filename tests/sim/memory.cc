#include "tests/sim/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "tests/sim/capture.h"
#include "tests/sim/core.h"
#include "tests/sim/scheduler.h"

namespace commpool::sim {
namespace {

constexpr CUresult kInvalid = CUDA_ERROR_INVALID_VALUE;

// A range of addresses that nothing else in the process can get.
class Reservation {
 public:
  Reservation(std::size_t size, std::size_t alignment)
      : padded_(size + alignment),
        base_(::mmap(nullptr, padded_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                     0)) {
    if (base_ == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    range_ = {(reinterpret_cast<CUdeviceptr>(base_) + alignment - 1) / alignment * alignment, size};
  }
  ~Reservation() { ::munmap(base_, padded_); }

  Range range() const { return range_; }

 private:
  std::size_t padded_;
  void* base_;
  Range range_{};
  Tally tally_{"reservations"};
};

struct Memory {
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>> handles;
  std::map<CUdeviceptr, std::unique_ptr<Reservation>> reservations;
  std::map<CUdeviceptr, Mapping> mappings;
  std::function<void(AddressChange, Range)> watcher = [](AddressChange, Range) {};
};

Memory& TheMemory() { return Immortal<Memory>(); }

// The entry that starts at `address` or is the nearest below it.
template <typename Map>
typename Map::mapped_type* AtOrBelow(Map& map, CUdeviceptr address) {
  const auto above = map.upper_bound(address);
  return above == map.begin() ? nullptr : &std::prev(above)->second;
}

bool AnyMappingIn(Range range) {
  const Mapping* last = AtOrBelow(TheMemory().mappings, range.end() - 1);
  return last != nullptr && last->range.Overlaps(range);
}

CUmemGenericAllocationHandle AddHandle(std::shared_ptr<Allocation> allocation) {
  ++Counter("handles");
  return TheMemory().handles.emplace(NewId(), std::move(allocation)).first->first;
}

const std::shared_ptr<Allocation>& AllocationOf(CUmemGenericAllocationHandle handle) {
  Require(TheMemory().handles.contains(handle), kInvalid, "no such allocation handle");
  return TheMemory().handles.at(handle);
}

Range Reserve(std::size_t size, std::size_t alignment) {
  auto reservation = std::make_unique<Reservation>(size, alignment);
  const Range range = reservation->range();
  TheMemory().reservations.emplace(range.address, std::move(reservation));
  return range;
}

Mapping& AddMapping(Range range, std::shared_ptr<Allocation> allocation) {
  Mapping& mapping = TheMemory().mappings[range.address];
  mapping.range = range;
  mapping.allocation = std::move(allocation);
  ++Counter("mappings");
  return mapping;
}

Mapping& WholeMapping(Range range) {
  const auto found = TheMemory().mappings.find(range.address);
  Require(found != TheMemory().mappings.end() && found->second.range.size == range.size &&
              !found->second.legacy,
          kInvalid, "the range is not one whole mapping");
  return found->second;
}

void Unmap(Range range) {
  Require(!HasQueuedWork(range), kInvalid, "queued work still uses the memory");
  TheMemory().watcher(AddressChange::kUnmap, range);
  TheMemory().mappings.erase(range.address);
  --Counter("mappings");
}

int GpuOf(const CUmemLocation& location) {
  Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, kInvalid, "the location is not a device");
  return sim::GpuOf(location.id);
}

void RequireGranular(std::size_t size) {
  Require(size > 0 && size % kGranularity == 0, kInvalid, size,
          " bytes is not a multiple of the granularity");
}

}  // namespace

const Mapping* FindMapping(Range range) {
  const Mapping* mapping = AtOrBelow(TheMemory().mappings, range.address);
  return mapping != nullptr && mapping->range.Contains(range) ? mapping : nullptr;
}

std::span<std::byte> Access(int gpu, Range range, CUmemAccess_flags needed) {
  const Mapping* mapping = FindMapping(range);
  Require(mapping != nullptr, kInvalid, "the range is not inside one mapping");
  Require((mapping->access.at(gpu) & needed) == needed, kInvalid,
          "cuMemSetAccess did not give this device that access");
  return mapping->allocation->bytes().subspan(range.address - mapping->range.address, range.size);
}

void WatchAddresses(std::function<void(AddressChange, Range)> watcher) {
  TheMemory().watcher = std::move(watcher);
}

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return EnterCuda(__func__, [&] {
    GpuOf(prop->location);
    *granularity = kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    Require(flags == 0 && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED, kInvalid,
            "the allocation must be pinned, with no flags");
    RequireGranular(size);
    const int types = prop->requestedHandleTypes;
    if ((types & CU_MEM_HANDLE_TYPE_FABRIC) != 0) throw Refusal{CUDA_ERROR_NOT_PERMITTED};
    *handle = AddHandle(Allocation::Create(
        GpuOf(prop->location), size, (types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return EnterCuda(__func__, [&] {
    AllocationOf(handle);
    TheMemory().handles.erase(handle);
    --Counter("handles");
  });
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    const Allocation& allocation = *AllocationOf(handle);
    Require(flags == 0 && handleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
                allocation.shareable(),
            kInvalid, "the allocation was not created for this handle type");
    if (!allocation.CanBeExported()) throw Refusal{kInvalid};
    const int fd = ::dup(allocation.fd());
    if (fd < 0) throw Refusal{CUDA_ERROR_OPERATING_SYSTEM};
    *static_cast<int*>(shareableHandle) = fd;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType shHandleType) {
  return EnterCuda(__func__, [&] {
    Require(shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, kInvalid,
            "only fds can be imported");
    *handle =
        AddHandle(Allocation::Import(static_cast<int>(reinterpret_cast<std::intptr_t>(osHandle))));
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* prop,
                                                CUmemGenericAllocationHandle handle) {
  return EnterCuda(__func__, [&] {
    const int device = DeviceOf(AllocationOf(handle)->gpu());
    *prop = {.type = CU_MEM_ALLOCATION_TYPE_PINNED};
    prop->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    prop->location.id = device;
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* addr) {
  return EnterCuda(__func__, [&] {
    const Mapping* mapping = FindMapping({reinterpret_cast<CUdeviceptr>(addr), 1});
    if (mapping == nullptr || mapping->legacy) throw Refusal{kInvalid};
    *handle = AddHandle(mapping->allocation);
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr /*addr*/,
                             unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    RequireGranular(size);
    Require(flags == 0 && (alignment & (alignment - 1)) == 0, kInvalid, "bad flags or alignment");
    *ptr = Reserve(size, std::max(alignment, kGranularity)).address;
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return EnterCuda(__func__, [&] {
    const auto found = TheMemory().reservations.find(ptr);
    Require(found != TheMemory().reservations.end() && found->second->range().size == size, kInvalid,
            "the range is not one whole reservation");
    Require(!AnyMappingIn({ptr, size}), kInvalid, "the range is still mapped");
    TheMemory().watcher(AddressChange::kFree, {ptr, size});
    TheMemory().reservations.erase(found);
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    const Range range{ptr, size};
    const std::shared_ptr<Allocation>& allocation = AllocationOf(handle);
    Require(offset == 0, CUDA_ERROR_NOT_SUPPORTED, "the offset must be zero");
    Require(size == allocation->bytes().size(), CUDA_ERROR_NOT_SUPPORTED,
            "the size must be the allocation's");
    const auto* reservation = AtOrBelow(TheMemory().reservations, ptr);
    Require(flags == 0 && ptr % kGranularity == 0 && reservation != nullptr &&
                (*reservation)->range().Contains(range) && !AnyMappingIn(range),
            kInvalid, "the range is not reserved, aligned and free");
    TheMemory().watcher(AddressChange::kMap, range);
    AddMapping(range, allocation);
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    Unmap(WholeMapping({ptr, size}).range);
    NoteOrder(ptr, size);
  });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    Mapping& mapping = WholeMapping({ptr, size});
    for (const CUmemAccessDesc& access : std::span(desc, count)) {
      mapping.access.at(GpuOf(access.location)) = access.flags;
    }
  });
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    const int gpu = CurrentGpu();
    Require(bytesize > 0, kInvalid, "the size is zero");
    auto allocation = Allocation::Create(gpu, bytesize, false);
    std::ranges::fill(allocation->bytes(), std::byte{0xcd});
    Mapping& mapping = AddMapping(Reserve(bytesize, 512), std::move(allocation));
    mapping.access.at(gpu) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    mapping.legacy.emplace(gpu);
    *dptr = mapping.range.address;
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    CurrentGpu();
    const auto found = TheMemory().mappings.find(dptr);
    Require(found != TheMemory().mappings.end() && found->second.legacy, kInvalid,
            "the address did not come from cuMemAlloc");
    Unmap(found->second.range);
    TheMemory().reservations.erase(dptr);
  });
}

}  // extern "C"
}  // namespace commpool::sim
