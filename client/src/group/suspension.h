// Gives a group's slabs back, and later takes the same again.
#pragma once

#include "client/src/collective/slab_provisioner.h"

namespace commpool::client {

// Remembers the shapes of a suspended group's slabs. A resume takes all of them again, or none. The
// calls are collective, and documented in commpool.h. Not thread-safe.
class Suspension {
 public:
  // All must outlive it.
  Suspension(Slabs& slabs, Agreement& agreement, BufferAllocator& allocator,
             SlabProvisioner& provisioner)
      : slabs_(slabs), agreement_(agreement), allocator_(allocator), provisioner_(provisioner) {}

  // `check` throws if this rank cannot.
  void Suspend(const std::function<void()>& check);
  // REQUIRES: it is suspended, and the slabs draw on room for bytes().
  void Restore();

  // Throws kFailedPrecondition, naming `call`, while the group is suspended.
  void Refuse(const char* call) const;
  bool suspended() const { return layout_.has_value(); }
  // What a resume will wait for.
  Bytes bytes() const;
  // A group that is suspended stays so, but will take nothing again.
  void ForgetSlabs() {
    if (layout_) layout_.emplace();
  }

 private:
  Slabs& slabs_;
  Agreement& agreement_;
  BufferAllocator& allocator_;
  SlabProvisioner& provisioner_;
  std::optional<BufferAllocator::Layout> layout_;
};

}  // namespace commpool::client
