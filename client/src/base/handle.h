// What the handles of commpool.h point to.
#pragma once

#include <atomic>
#include <cstddef>

#include "client/src/base/process.h"
#include "common/bytes.h"

namespace commpool::client {

class Group;

// The base of all but buffers.
struct Resource {
  const ForkGuard fork_guard;
  std::atomic<bool> closed{false};  // Any thread may set it. See Closable.
};

// A Buffer of `group`, or an UngroupedBuffer if that is null. It has no virtual functions, because
// a group's buffers are on the path of every step.
struct Handle {
  Group* group = nullptr;
};

// A part of a named slab or of a region. The methods are documented in commpool.h.
class UngroupedBuffer : public Handle {
 public:
  UngroupedBuffer(Bytes offset, Bytes size) : offset_(offset), size_(size) {}
  UngroupedBuffer(const UngroupedBuffer&) = delete;
  virtual ~UngroupedBuffer() = default;

  Bytes offset() const { return offset_; }
  Bytes size() const { return size_; }
  virtual std::byte* data() const = 0;
  virtual bool IsRevoked() const = 0;
  virtual void RecordStream(void* stream) = 0;
  // Deletes it.
  virtual void Release(void* stream) noexcept = 0;

 private:
  const Bytes offset_;
  const Bytes size_;
};

}  // namespace commpool::client
