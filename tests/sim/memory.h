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
#include "tests/sim/devices.h"
#include "tests/sim/gpus.h"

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
  static std::shared_ptr<Allocation> Create(int gpu, std::size_t size, bool shareable);
  static std::shared_ptr<Allocation> Import(int fd);

  Allocation(Fd fd, bool imported);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  int fd() const { return fd_.get(); }
  int gpu() const { return header_.gpu; }
  bool shareable() const { return header_.shareable; }
  std::span<std::byte> bytes() const { return {data_, header_.size}; }

  // False for an imported allocation, unless COMMPOOL_SIM_REEXPORT is "allow".
  bool CanBeExported() const;

 private:
  struct Header {
    std::uint64_t magic;
    std::size_t size;
    int gpu;
    bool shareable;
  };

  Fd fd_;
  bool imported_;
  Header header_{};
  std::byte* data_ = nullptr;
};

struct Mapping {
  Range range;
  std::shared_ptr<Allocation> allocation;
  std::array<CUmemAccess_flags, kGpus> access{};
  std::optional<ContextResident> legacy;  // Set for memory from cuMemAlloc.
};

// The one mapping that holds all of `range`, or null.
const Mapping* FindMapping(Range range);

// The bytes of `range`, for work on `gpu`. It is a violation if that card lacks the access.
std::span<std::byte> Access(int gpu, Range range, CUmemAccess_flags needed);

// Lets the simulated NCCL object, by throwing, to what is done to registered addresses.
enum class AddressChange { kMap, kUnmap, kFree };
void WatchAddresses(std::function<void(AddressChange, Range)> watcher);

}  // namespace commpool::sim
