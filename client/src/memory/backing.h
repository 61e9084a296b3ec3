// Memory, apart from the addresses at which it shows.
#pragma once

#include "client/src/memory/address_range.h"

namespace commpool::client {

enum class Access { kWrite, kRead };

// One allocation, mapped into a range that outlives it. Its end leaves the addresses reserved, so
// other memory can take its place.
class Backing {
 public:
  // What to map: a slab's fd, or on a GPU memory that this process has made.
  struct Source {
    const CudaDevice* gpu = nullptr;  // Null on the host.
    int fd = -1;
    const GpuAllocation* allocation = nullptr;
    // A host reader's writes go to copies of its own: torch ignores DLPack's read-only flag, and
    // would crash on a mapping that cannot be written.
    Access access = Access::kWrite;
    // In place of an fd: ordinary host memory, full of zeros, of which a forked child gets a copy.
    bool anonymous = false;
    // A forked child keeps the mapping of this host slab.
    bool inherited = false;
    // A host reader maps the slab's own pages, and so needs a WriteTrap. Only these can be pinned:
    // the kernel would first copy every page of a private mapping.
    bool shared = false;
  };

  // `size` is the whole allocation's. On a GPU, the peers that can reach it get access too.
  Backing(AddressRange& range, Bytes offset, Bytes size, const Source& source);
  Backing(const Backing&) = delete;
  ~Backing() { Unmap(); }

  // Whether a child that is forked from now on keeps this mapping of a host slab.
  void SetInherited(bool inherited) noexcept;

  // These two are for host memory, and take whole pages. They do nothing on a GPU.

  // Makes the pages present, which is several times quicker than a fault for each.
  void Fill(Bytes offset, Bytes size);
  // Drops what a reader has written, so that it sees the slab's own pages again.
  void Revert(Bytes offset, Bytes size) noexcept;

 private:
  void MapOnGpu(const CudaDevice& gpu, const GpuAllocation& allocation);
  void MapOnHost(const Source& source);
  void Unmap() noexcept;

  AddressRange& range_;
  std::byte* const data_;
  const Bytes size_;
  const Access access_;
  bool mapped_ = false;
};

// A slab at addresses of its own.
struct Mapping {
  Mapping(Bytes size, const Backing::Source& source)
      : range(source.gpu, size), backing(range, 0, size, source) {}

  std::byte* data() const { return range.data(); }

  AddressRange range;
  Backing backing;
};

}  // namespace commpool::client
