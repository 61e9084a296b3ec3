// Whole slabs for an allocator that cuts them up itself, as torch.cuda.MemPool does.
#pragma once

#include "client/src/memory/allocator_functions.h"
#include "client/src/memory/slabs.h"
#include "common/mutex.h"

namespace commpool::client {

// Each segment is a slab of its own that NCCL can register. commpool does not register it: the
// caller asks from any thread with its own lock held, which is no place for a collective call.
//
// It shares no lock with its group, and may outlive it. Thread-safe.
class Segments : public SegmentSource {
 public:
  // Leases as `source` does. `mode` is how operators are told that the segments are registered.
  Segments(const Slabs::Source& source, Mode mode);

  void* Allocate(Bytes size, int device, void* stream) override;
  void Free(void* segment, void* stream) override;

  Bytes bytes() const { return bytes_; }

 private:
  const ForkGuard fork_guard_;
  const Mode mode_;
  const CudaDevice gpu_;
  Mutex mutex_;
  StreamOrder streams_;
  Slabs slabs_ COMMPOOL_GUARDED_BY(mutex_);
  std::map<void*, Slab*> live_ COMMPOOL_GUARDED_BY(mutex_);
  std::atomic<Bytes> bytes_{0};
};

}  // namespace commpool::client
