// Whole slabs for an allocator that cuts them up itself, as torch.cuda.MemPool does.
#pragma once

#include "client/src/memory/slabs.h"
#include "common/mutex.h"
#include "commpool/commpool.h"

namespace commpool::client {

// Each segment is a slab of its own that NCCL can register. commpool does not register it: the
// caller asks from any thread with its own lock held, which is no place for a collective call.
//
// It shares no lock with its group, and lives on until its last segment is freed. Thread-safe.
class Segments : public std::enable_shared_from_this<Segments> {
 public:
  // The functions take no context, so each open allocator needs a pair of its own.
  static constexpr std::size_t kMaxOpen = 64;

  // Leases as `source` does. `mode` is how operators are told that the segments are registered.
  Segments(const Slabs::Source& source, Mode mode);

  // Returns the same functions each time.
  commpool_allocator Open();
  // Makes the allocating function fail from now on.
  void Close();

  Bytes bytes() const { return bytes_; }

 private:
  friend struct SegmentFunctions;

  Slab& Allocate(Bytes size, int device, void* stream);
  void Free(Slab& slab, void* stream);

  const ForkGuard fork_guard_;
  const Mode mode_;
  const CudaDevice gpu_;
  Mutex mutex_;
  StreamOrder streams_;
  Slabs slabs_ COMMPOOL_GUARDED_BY(mutex_);
  std::atomic<Bytes> bytes_{0};
};

}  // namespace commpool::client
