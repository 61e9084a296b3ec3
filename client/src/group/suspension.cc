#include "client/src/group/suspension.h"

#include "client/src/collective/admission.h"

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

// One wait for both: two jobs that each held a claim could wait for their slabs for ever.
Hold Suspension::Admit(Room use, Bytes size, Seconds timeout, const Hold* promise) {
  const Operation operation = use == Room::kForSlabs ? Operation::kAdmit : Operation::kClaim;
  const Bytes total = RoundUp(size, slabs_.pool().granularity) + bytes();
  const auto ask = [&](Gang gang, Seconds left) {
    return slabs_.ClaimRoom(use, total, {.gang = gang, .source = promise}, left);
  };
  Hold room;
  if (const auto wait = slabs_.NoteWait(timeout); promise != nullptr) {
    agreement_.Gather({.operation = operation}, [&] { room = ask({}, timeout); }, timeout);
  } else {
    room = AdmitTogether(agreement_, operation, ask, timeout,
                         [&] { return slabs_.HoldsAny() && use == Room::kForSlabs; });
  }
  const ScopeGuard drawing = slabs_.DrawOn(std::move(room));
  if (layout_) Restore();
  return slabs_.TakeRoom();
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
