// Device memory. A device address is reserved with no access, so the host faults on it; simulated
// work reaches the bytes through a second mapping of the allocation's memfd.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "common/posix.h"
#include "tests/sim/driver/devices.h"
#include "tests/sim/driver/gpus.h"

namespace commpool::sim {

struct Range {
  CUdeviceptr address;
  std::size_t size;

  CUdeviceptr end() const { return address + size; }
  bool Contains(Range other) const { return address <= other.address && other.end() <= end(); }
  bool Overlaps(Range other) const { return address < other.end() && other.address < end(); }
};

// This process's reference to a physical allocation.
class Allocation {
 public:
  // `handle_types` are CUmemAllocationHandleTypes.
  static std::shared_ptr<Allocation> Create(int gpu, std::size_t size, int handle_types);
  static std::shared_ptr<Allocation> Import(int fd);

  Allocation(MemoryFd fd, bool imported);
  ~Allocation();

  int fd() const { return fd_.get(); }
  int gpu() const { return header_.gpu; }
  std::size_t size() const { return header_.size; }
  bool imported() const { return imported_; }
  int handle_types() const { return header_.handle_types; }

  // Whether it was created for that type and, if it was imported, COMMPOOL_SIM_REEXPORT allows it.
  bool CanBeExported(CUmemAllocationHandleType type) const;

 private:
  struct Header {
    std::uint64_t magic;
    std::size_t size;
    int gpu;
    int handle_types;
  };

  MemoryFd fd_;
  bool imported_;
  Header header_{};
};

struct Mapping {
  Range range;
  std::shared_ptr<Allocation> allocation;
  std::byte* bytes = nullptr;  // Mappings that touch on the device touch here too.
  std::array<CUmemAccess_flags, kGpus> access{};
  std::optional<ContextResident> legacy;  // Set by MapLegacy().
};

// Maps all of an allocation at a new address, for the context of `gpu`, as cuMemAlloc and CUDA IPC
// do. It is a violation to unmap it under queued work.
const Mapping& MapLegacy(std::shared_ptr<Allocation> allocation, int gpu);
void UnmapLegacy(const Mapping& mapping);

// The one mapping that holds all of `range`, or null.
const Mapping* FindMapping(Range range);

// The bytes of `range`, for work on `gpu`. It is a violation if that card lacks the access.
std::span<std::byte> Access(int gpu, Range range, CUmemAccess_flags needed);

// Fills with 0xff, a NaN, whatever is mapped in `range` and has ever been touched.
void Poison(Range range);

// Whether `address` is a device address, mapped or not.
bool IsReserved(CUdeviceptr address);

// Pins host memory, as a call of the driver's `function`.
CUresult Pin(const char* function, void* bytes, std::size_t size, unsigned flags = 0);

// Whether one pin has all these bytes.
bool IsPinned(const void* host, std::size_t size = 1);
bool IsPinnedToRead(const void* host);

// Lets the simulated NCCL object, by throwing, to what is done to registered addresses.
enum class AddressChange { kMap, kUnmap, kFree };
void WatchAddresses(std::function<void(AddressChange, Range)> watcher);

}  // namespace commpool::sim
