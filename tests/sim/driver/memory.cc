#include "tests/sim/driver/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "common/bytes.h"
#include "tests/sim/driver/capture.h"
#include "tests/sim/driver/core.h"
#include "tests/sim/driver/costs.h"
#include "tests/sim/driver/pinning.h"
#include "tests/sim/driver/poison.h"
#include "tests/sim/driver/scheduler.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

constexpr CUresult kInvalid = CUDA_ERROR_INVALID_VALUE;

constexpr int kNoMemory = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// A range of addresses that nothing else in the process can get. As many again come after it, at
// which the simulation reaches the bytes.
class Reservation {
 public:
  Reservation(std::size_t size, std::size_t alignment)
      : half_(RoundUp(size + alignment, kPage)),
        base_(::mmap(nullptr, 2 * half_, PROT_NONE, kNoMemory, -1, 0)) {
    if (base_ == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    range_ = {RoundUp(reinterpret_cast<CUdeviceptr>(base_), alignment), size};
  }
  ~Reservation() { ::munmap(base_, 2 * half_); }

  Range range() const { return range_; }
  std::byte* BytesAt(CUdeviceptr address) const {
    return reinterpret_cast<std::byte*>(address + half_);
  }

 private:
  std::size_t half_;
  void* base_;
  Range range_{};
  Tally tally_{"reservations"};
};

struct Memory {
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Allocation>> handles;
  std::map<CUdeviceptr, std::unique_ptr<Reservation>> reservations;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUdeviceptr, Range> pinned;          // Host memory.
  std::map<CUdeviceptr, Range> pinned_to_read;  // Those of them.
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

// REQUIRES: `range` is reserved.
Mapping& AddMapping(Range range, std::shared_ptr<Allocation> allocation) {
  std::byte* bytes = (*AtOrBelow(TheMemory().reservations, range.address))->BytesAt(range.address);
  if (::mmap(bytes, range.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, allocation->fd(),
             kHeaderBytes) == MAP_FAILED) {
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  }
  ::madvise(bytes, range.size, MADV_DONTFORK);
  Mapping& mapping = TheMemory().mappings[range.address];
  mapping.range = range;
  mapping.allocation = std::move(allocation);
  mapping.bytes = bytes;
  ++Counter("mappings");
  Charge(TheCosts().map_seconds + TheCosts().map_seconds_per_gib * InGib(range.size));
  return mapping;
}

void SetAccess(Mapping& mapping, int gpu, CUmemAccess_flags flags) {
  mapping.access.at(gpu) = flags;
  Charge(TheCosts().set_access_seconds +
         TheCosts().set_access_seconds_per_gib * InGib(mapping.range.size));
}

std::vector<Mapping*> WholeMappings(Range range) {
  std::vector<Mapping*> parts;
  for (CUdeviceptr at = range.address; parts.empty() || at < range.end();) {
    const auto found = TheMemory().mappings.find(at);
    Require(found != TheMemory().mappings.end() && range.Contains(found->second.range) &&
                !found->second.legacy,
            kInvalid, "the range is not made of whole mappings");
    at = parts.emplace_back(&found->second)->range.end();
  }
  return parts;
}

void Unmap(const Mapping& mapping) {
  const Range range = mapping.range;
  Require(!HasQueuedWork(range), kInvalid, "queued work still uses the memory");
  TheMemory().watcher(AddressChange::kUnmap, range);
  ForgetFreed(range.address, range.size);
  std::ignore = ::mmap(mapping.bytes, range.size, PROT_NONE, kNoMemory | MAP_FIXED, -1, 0);
  TheMemory().mappings.erase(range.address);
  --Counter("mappings");
  Charge(TheCosts().unmap_seconds + TheCosts().unmap_seconds_per_gib * InGib(range.size));
}

int GpuAt(const CUmemLocation& location) {
  Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, kInvalid, "the location is not a device");
  return GpuOf(location.id);
}

void RequireGranular(std::size_t size) {
  Require(size > 0 && size % kGranularity == 0, kInvalid, size,
          " bytes is not a multiple of the granularity");
}

}  // namespace

const Mapping& MapLegacy(std::shared_ptr<Allocation> allocation, int gpu) {
  const Range range = Reserve(allocation->size(), kPage);
  Mapping& mapping = AddMapping(range, std::move(allocation));
  SetAccess(mapping, gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  // torch takes an opened handle's memory to be on the card that has it.
  mapping.access.at(mapping.allocation->gpu()) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  mapping.legacy.emplace(gpu);
  return mapping;
}

void UnmapLegacy(const Mapping& mapping) {
  const CUdeviceptr address = mapping.range.address;
  Unmap(mapping);
  TheMemory().reservations.erase(address);
  Charge(TheCosts().release_seconds);
}

const Mapping* FindMapping(Range range) {
  const Mapping* mapping = AtOrBelow(TheMemory().mappings, range.address);
  return mapping != nullptr && mapping->range.Contains(range) ? mapping : nullptr;
}

std::span<std::byte> Access(int gpu, Range range, CUmemAccess_flags needed) {
  if (range.size == 0) return {};
  for (CUdeviceptr at = range.address; at < range.end();) {
    const Mapping* part = FindMapping({at, 1});
    Require(part != nullptr, kInvalid, "the range is not all mapped");
    Require((part->access.at(gpu) & needed) == needed, kInvalid,
            "cuMemSetAccess did not give this device that access");
    at = part->range.end();
  }
  const Mapping& first = *FindMapping({range.address, 1});
  return {first.bytes + (range.address - first.range.address), range.size};
}

// A page that was never touched holds nothing, and filling gigabytes of those would be slow.
void Poison(Range range) {
  if (IsHollow(range.size)) return;
  for (CUdeviceptr at = range.address; at < range.end();) {
    const Mapping* part = FindMapping({at, 1});
    if (part == nullptr) return;
    const std::size_t begin = at - part->range.address;
    at = std::min(range.end(), part->range.end());
    const std::size_t end = at - part->range.address;
    const std::size_t first = begin / kPage * kPage;
    std::vector<unsigned char> touched((end - first + kPage - 1) / kPage);
    ::mincore(part->bytes + first, end - first, touched.data());
    for (std::size_t i = 0; i < touched.size(); ++i) {
      const std::size_t from = std::max(begin, first + i * kPage);
      const std::size_t to = std::min(end, first + (i + 1) * kPage);
      if ((touched[i] & 1) != 0) std::memset(part->bytes + from, 0xff, to - from);
    }
  }
}

bool IsReserved(CUdeviceptr address) {
  const auto* reservation = AtOrBelow(TheMemory().reservations, address);
  return reservation != nullptr && (*reservation)->range().Contains({address, 1});
}

bool IsPinned(const void* host, std::size_t size) {
  const auto address = reinterpret_cast<CUdeviceptr>(host);
  const Range* pinned = AtOrBelow(TheMemory().pinned, address);
  return pinned != nullptr && pinned->Contains({address, size});
}

bool IsPinnedToRead(const void* host) {
  const auto address = reinterpret_cast<CUdeviceptr>(host);
  const Range* pinned = AtOrBelow(TheMemory().pinned_to_read, address);
  return pinned != nullptr && pinned->Contains({address, 1});
}

void WatchAddresses(std::function<void(AddressChange, Range)> watcher) {
  TheMemory().watcher = std::move(watcher);
}

CUresult Pin(const char* function, void* bytes, std::size_t size, unsigned flags) {
  return EnterCuda(function, [&] {
    RequireNoCapture();
    Require((flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0 || !IsReadOnly(bytes), kInvalid,
            "a read-only mapping can be pinned only for reading");
    CurrentGpu();
    const Range range{reinterpret_cast<CUdeviceptr>(bytes), size};
    const Range* last = AtOrBelow(TheMemory().pinned, range.end() - 1);
    if (last != nullptr && last->Overlaps(range)) {
      throw Refusal{CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED};
    }
    TheMemory().pinned.emplace(range.address, range);
    if ((flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0)
      TheMemory().pinned_to_read[range.address] = range;
    Counter("pinned_bytes") += static_cast<std::int64_t>(size);
    ChargeForPinning(bytes, size);
  });
}

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return EnterCuda(__func__, [&] {
    GpuAt(prop->location);
    *granularity = kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    Require(flags == 0 && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED, kInvalid,
            "the allocation must be pinned, with no flags");
    RequireGranular(size);
    *handle =
        AddHandle(Allocation::Create(GpuAt(prop->location), size, prop->requestedHandleTypes));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return EnterCuda(__func__, [&] {
    AllocationOf(handle);
    TheMemory().handles.erase(handle);
    --Counter("handles");
    Charge(TheCosts().release_seconds);
  });
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    const Allocation& allocation = *AllocationOf(handle);
    Require(flags == 0, kInvalid, "flags must be 0");
    if (!allocation.CanBeExported(handleType)) throw Refusal{kInvalid};
    if (handleType == CU_MEM_HANDLE_TYPE_FABRIC) {
      *static_cast<CUmemFabricHandle*>(shareableHandle) = {};  // Nothing here imports one.
      return;
    }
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
    Require(found != TheMemory().reservations.end() && found->second->range().size == size,
            kInvalid, "the range is not one whole reservation");
    Require(!AnyMappingIn({ptr, size}), kInvalid, "the range is still mapped");
    TheMemory().watcher(AddressChange::kFree, {ptr, size});
    TheMemory().reservations.erase(found);
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return EnterCuda(__func__, [&] {
    const Range range{ptr, size};
    const std::shared_ptr<Allocation>& allocation = AllocationOf(handle);
    Require(offset == 0, CUDA_ERROR_NOT_SUPPORTED, "the offset must be zero");
    Require(size == allocation->size(), CUDA_ERROR_NOT_SUPPORTED,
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
    for (const Mapping* mapping : WholeMappings({ptr, size})) Unmap(*mapping);
  });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  return EnterCuda(__func__, [&] {
    for (Mapping* mapping : WholeMappings({ptr, size})) {
      for (const CUmemAccessDesc& access : std::span(desc, count)) {
        SetAccess(*mapping, GpuAt(access.location), access.flags);
      }
    }
  });
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    const int gpu = CurrentGpu();
    Require(bytesize > 0, kInvalid, "the size is zero");
    const Mapping& mapping =
        MapLegacy(Allocation::Create(gpu, bytesize, CU_MEM_HANDLE_TYPE_NONE), gpu);
    if (!IsHollow(bytesize)) std::memset(mapping.bytes, 0xff, std::min(bytesize, kGranularity));
    *dptr = mapping.range.address;
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    CurrentGpu();
    const auto found = TheMemory().mappings.find(dptr);
    Require(found != TheMemory().mappings.end() && found->second.legacy &&
                !found->second.allocation->imported(),
            kInvalid, "the address did not come from cuMemAlloc");
    UnmapLegacy(found->second);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* pbase, size_t* psize, CUdeviceptr dptr) {
  return EnterCuda(__func__, [&] {
    const Mapping* mapping = FindMapping({dptr, 1});
    if (mapping == nullptr) throw Refusal{CUDA_ERROR_NOT_FOUND};
    if (pbase != nullptr) *pbase = mapping->range.address;
    if (psize != nullptr) *psize = mapping->range.size;
  });
}

CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned int Flags) {
  return Pin(__func__, p, bytesize, Flags);
}

CUresult cuMemHostUnregister(void* p) {
  return EnterCuda(__func__, [&] {
    RequireNoCapture();
    const auto found = TheMemory().pinned.find(reinterpret_cast<CUdeviceptr>(p));
    if (found == TheMemory().pinned.end()) throw Refusal{CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED};
    Require(!HasQueuedWork(found->second), kInvalid, "queued work still uses the memory");
    TheMemory().pinned_to_read.erase(found->first);
    TheMemory().pinned.erase(found);
  });
}

}  // extern "C"
}  // namespace commpool::sim
