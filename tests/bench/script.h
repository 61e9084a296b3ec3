// A sequence of acquires, releases and step boundaries, to replay on one allocator or another.
#pragma once

#include <cstdint>
#include <vector>

#include "common/bytes.h"
#include "commpool/commpool.hpp"

namespace commpool::bench {

struct Script {
  enum class Op { kAcquire, kRelease, kMarkStep };

  struct Event {
    Op op;
    std::uint32_t buffer = 0;  // Less than `buffers`.
    Bytes size = 0;
  };

  std::vector<Event> events;
  std::uint32_t buffers = 0;
};

// `handles` has a place for each buffer. The caller owns it, so that a replay allocates nothing.
template <typename Allocator>
void Replay(const Script& script, Allocator& allocator,
            std::vector<typename Allocator::Handle>& handles) {
  for (const Script::Event& event : script.events) {
    if (event.op == Script::Op::kAcquire) {
      handles[event.buffer] = allocator.Acquire(event.size);
    } else if (event.op == Script::Op::kRelease) {
      allocator.Release(handles[event.buffer]);
    } else {
      allocator.MarkStep();
    }
  }
}

// A group as an allocator. Each call is one call of the C interface.
struct GroupAllocator {
  using Handle = Buffer;

  Buffer Acquire(Bytes size) {
    Buffer buffer = group.Acquire(size);
    static_cast<void>(buffer.data());  // Asking for the address is part of the cost.
    return buffer;
  }
  static void Release(Buffer& buffer) { buffer.Release(); }
  void MarkStep() { group.MarkStep(); }

  Group group;
};

}  // namespace commpool::bench
