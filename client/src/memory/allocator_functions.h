// Plain functions for an allocator that cuts segments up itself, as torch.cuda.MemPool does.
#pragma once

#include <memory>

#include "common/bytes.h"
#include "commpool/commpool.h"

namespace commpool::client {

// Where such an allocator's segments come from. It is called on any thread, and is kept alive until
// its last segment is freed.
class SegmentSource : public std::enable_shared_from_this<SegmentSource> {
 public:
  // The functions take no context, so each open source needs a pair of its own.
  static constexpr std::size_t kMaxOpen = 64;

  virtual ~SegmentSource() = default;

  // Returns the same functions each time.
  commpool_allocator Open();
  // Makes the allocating function fail from now on.
  void Close();

  virtual void* Allocate(Bytes size, int device, void* stream) = 0;
  // If this throws, the segment counts as still in use.
  virtual void Free(void* segment, void* stream) = 0;
};

}  // namespace commpool::client
