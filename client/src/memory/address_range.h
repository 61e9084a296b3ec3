// Addresses, apart from the memory behind them.
#pragma once

#include <cstddef>
#include <map>

#include "client/src/memory/cuda_device.h"

namespace commpool::client {

// Reserves addresses on a GPU or on the host. Touching one that has no Backing is a fault. A forked
// child does not inherit them. Not thread-safe.
class AddressRange {
 public:
  // `gpu` is null for the host, and need not outlive this. `size` is a multiple of its granularity.
  AddressRange(const CudaDevice* gpu, Bytes size);
  AddressRange(const AddressRange&) = delete;
  // REQUIRES: its backings have gone.
  ~AddressRange();

  std::byte* data() const { return data_; }
  Bytes size() const { return size_; }
  bool on_gpu() const { return on_gpu_; }

  // Keeps the addresses reserved for ever, and takes no new backing. NCCL knows a registration by
  // its address, so new pages under one that it still remembers would be taken for the old.
  void Quarantine() { quarantined_ = true; }

 private:
  friend class Backing;

  // For a backing, which has that part of the range to itself.
  std::byte* Take(Bytes offset, Bytes size);
  void Give(const std::byte* data);

  const Bytes size_;
  const bool on_gpu_;
  std::byte* data_ = nullptr;
  bool quarantined_ = false;
  std::map<Bytes, Bytes> backed_;  // From where to where.
};

}  // namespace commpool::client
