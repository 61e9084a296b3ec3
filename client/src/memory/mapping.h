// A slab's memory in this process.
#pragma once

#include <cstddef>
#include <memory>

#include "common/bytes.h"

namespace commpool::client {

enum class Access { kWrite, kRead };

// Unmaps when destroyed.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  virtual ~Mapping() = default;

  virtual std::byte* data() const = 0;

  // Keeps the addresses reserved for ever once the memory is gone. NCCL knows a registration by its
  // address, so new pages under one that it still remembers would be taken for the old.
  virtual void RetireAddresses() {}

  // These two are for host memory, and take whole pages.

  // Makes the pages present, which is several times quicker than a fault for each.
  virtual void Fill(Bytes /*offset*/, Bytes /*size*/) {}
  // Drops what a reader has written, so that it sees the slab's own pages again.
  virtual void Revert(Bytes /*offset*/, Bytes /*size*/) noexcept {}
};

// Maps a memfd, hidden from forked children. A reader's writes go to copies of its own: torch
// ignores DLPack's read-only flag, and would crash on a mapping that cannot be written.
std::unique_ptr<Mapping> MapHostSlab(int fd, Bytes size, Access access);

}  // namespace commpool::client
