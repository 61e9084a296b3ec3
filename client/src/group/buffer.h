// A group's buffer.
#pragma once

#include <vector>

#include "client/src/base/handle.h"
#include "client/src/memory/slabs.h"
#include "client/src/plan/buffer_allocator.h"

namespace commpool::client {

struct Buffer : Handle {
  Slab& slab() const { return *allocation.in->slab; }
  std::byte* data() const { return slab().data() ? slab().data() + allocation.offset : nullptr; }

  Allocation allocation{};
  // Where it was acquired, then those recorded, then where it was released. Empty on the host, and
  // while the handle is unused.
  std::vector<void*> streams;
  bool use_ended = false;   // Its last use has been noted, so the stream of its release is not.
  bool in_graph = false;    // A graph has its address, and may use it at any time.
  bool of_capture = false;  // The latest capture acquired it, and may reuse its memory.
  Buffer* next_unused = nullptr;
};

}  // namespace commpool::client
