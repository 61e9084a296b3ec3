// A host slab in which a region keeps one chunk while it is suspended.
#pragma once

#include <memory>

#include "client/src/memory/backing.h"
#include "client/src/session/kept_slabs.h"

namespace commpool::client {

// The lease on the slab, which is mapped and pinned and stays so afterwards: a repeated switch only
// passes leases back and forth. REQUIRES: no copy is in flight when it is destroyed.
class ParkingSpot {
 public:
  ParkingSpot(const std::shared_ptr<KeptSlabs>& kept, const std::shared_ptr<const CudaDevice>& gpu,
              Grant grant);

  std::byte* data() const { return data_; }

 private:
  const Hold hold_;
  KeptSlabs::Loan loan_;
  std::byte* data_ = nullptr;
};

}  // namespace commpool::client
