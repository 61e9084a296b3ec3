// A slab's memory in this process.
#pragma once

#include <cstddef>
#include <memory>

#include "common/bytes.h"

namespace commpool::client {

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
};

// Maps a memfd with its pages present, and hidden from forked children.
std::unique_ptr<Mapping> MapHostSlab(int fd, Bytes size);

}  // namespace commpool::client
