#include "client/src/group/suspension.h"

namespace commpool::client {

void Suspension::Suspend(const std::function<void()>& check) {
  if (layout_) return;
  agreement_.Gather({.operation = Operation::kSuspend}, [&] {
    provisioner_.CatchUp();
    check();
  });
  // The next user may allocate for itself, where a warm slab is in the way.
  for (const auto& [id, slab] : slabs_.all()) slabs_.at(id).MarkDiscard();
  layout_ = allocator_.RetireAll();
  provisioner_.ReturnSpent();
}

void Suspension::Refuse(const char* call) const {
  if (layout_) {
    throw Failure(Code::kFailedPrecondition, "cannot ", call, " while group ",
                  slabs_.source().group.name, " is suspended: resume it first");
  }
}

Bytes Suspension::bytes() const {
  if (!layout_) return 0;
  Bytes total = 0;
  for (const auto& shape : layout_->slabs) total += shape.size;
  return total;
}

void Suspension::Restore() {
  allocator_.Restore(*layout_, provisioner_.Establish(*layout_));
  layout_.reset();
}

}  // namespace commpool::client
