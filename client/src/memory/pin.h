// Host memory that a GPU can copy to and from at the link's speed.
#pragma once

#include <memory>

#include "client/src/memory/backing.h"

namespace commpool::client {

// Pins a mapping for as long as it lives. If the driver refuses, it warns once and the memory stays
// pageable: copies then work as before, several times slower.
class Pin {
 public:
  // Pages that nobody has touched yet are placed on the GPU's NUMA node. The driver faults them in,
  // so they are charged to this process's cgroup. `mapping` must outlive this.
  Pin(std::shared_ptr<const CudaDevice> gpu, Mapping& mapping, Bytes size, Access access);
  Pin(const Pin&) = delete;
  ~Pin();

  const CudaDevice& gpu() const { return *gpu_; }

 private:
  const std::shared_ptr<const CudaDevice> gpu_;
  Mapping& mapping_;
  bool pinned_ = false;
};

}  // namespace commpool::client
