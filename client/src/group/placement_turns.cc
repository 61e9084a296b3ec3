// The part of Placement that takes turns with other processes: suspend, resume and claim.
#include "client/src/collective/admission.h"
#include "client/src/group/placement.h"

namespace commpool::client {

void Placement::Suspend(const std::function<void()>& check) {
  if (suspended_) return;
  agreement_.GatherFlags({.operation = Operation::kSuspend}, [&] {
    HandleRevocations();
    check();
    return false;
  });
  Suspended& suspended = suspended_.emplace(Suspended{.following = following_});
  for (Slab* slab : slabs_.Where([](const Slab&) { return true; })) {
    if (slab->role != Role::kRetired) {
      suspended.slabs.push_back({slab->size, slab->role, slab == plan_slab_});
    }
    // The next user may allocate for itself, where a warm slab is in the way.
    slab->discard = true;
    Retire(*slab);
  }
  try {
    DeregisterSpent();
  } catch (...) {
    CleanUpAfterFailure();
    throw;
  }
  slabs_.Sweep();
}

void Placement::Resume(Seconds timeout) {
  if (!suspended_) return;
  const Admission admission(slabs_, agreement_, Room::kForSlabs, SuspendedBytes(), timeout);
  Restore();
}

// One wait for both: two jobs that each held a claim could wait for their slabs for ever.
LeaseId Placement::Claim(Bytes size, Seconds timeout) {
  const Bytes total = RoundUp(size, slabs_.pool().granularity) + SuspendedBytes();
  const Admission admission(slabs_, agreement_, Room::kForCaller, total, timeout);
  if (suspended_) Restore();
  return slabs_.TakeRoom();
}

Bytes Placement::SuspendedBytes() const {
  if (!suspended_) return 0;
  Bytes total = 0;
  for (const Suspended::Shape& shape : suspended_->slabs) total += shape.size;
  return total;
}

// REQUIRES: an Admission holds the room.
void Placement::Restore() {
  const std::vector<Suspended::Shape>& shapes = suspended_->slabs;
  const auto registers = [&](std::size_t i) { return shapes[i].role != Role::kDynamic; };

  // Until all are there and registered, each has no role, and a buffer to keep it from being swept.
  std::vector<Slab*> taken;
  try {
    agreement_.GatherFlags({.operation = Operation::kResume, .layout = registrar_.communicators()},
                           [&] {
                             for (std::size_t i = 0; i < shapes.size(); ++i) {
                               taken.push_back(&slabs_.Lease(shapes[i].size, registers(i), {}));
                               taken.back()->live = 1;
                             }
                             return false;
                           });
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      if (registers(i)) registrar_.Register(*taken[i]);
    }
  } catch (...) {
    for (Slab* slab : taken) {
      slab->live = 0;
      slab->discard = true;
    }
    CleanUpAfterFailure();
    throw;
  }

  for (std::size_t i = 0; i < shapes.size(); ++i) {
    Slab& slab = *taken[i];
    slab.live = 0;
    slab.role = shapes[i].role;
    if (shapes[i].of_plan) plan_slab_ = &slab;
    if (slab.role == Role::kReserved) {
      reserved_.Add(slab.id, slab.size);
      ++reserved_slabs_;
    } else if (slab.role == Role::kDynamic) {
      dynamic_.Adopt(slab.id, slab.size, {});
    }
  }
  following_ = suspended_->following;
  suspended_.reset();
}

void Placement::RefuseIfSuspended(const char* call) const {
  if (suspended_) {
    throw Failure(Code::kFailedPrecondition, "cannot ", call, " while group ",
                  slabs_.source().group.name, " is suspended: resume it first");
  }
}

}  // namespace commpool::client
