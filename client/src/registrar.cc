#include "client/src/registrar.h"

#include <algorithm>

namespace commpool::client {
namespace {

// FSDP2 makes a communicator for each unit that it reshards to fewer ranks.
constexpr std::size_t kMaxCommunicators = 1024;
// The names go to the daemon in one packet, and are only for operators to read.
constexpr std::size_t kMaxNames = 64;

}  // namespace

bool Registrar::Add(Communicator communicator, std::string name) {
  if (gpu_ == nullptr) {
    throw Failure(Code::kInvalidArgument, "NCCL cannot register a host group's slabs");
  }
  if (!enabled() || std::ranges::count(communicators_, communicator) > 0) return false;
  if (communicators_.size() == kMaxCommunicators) {
    throw Failure(Code::kInvalidArgument, "a group takes at most ", kMaxCommunicators,
                  " communicators");
  }
  communicator.AwaitReady(limit_);
  if (const int device = communicator.Device(); device != gpu_->ordinal()) {
    throw Failure(Code::kInvalidArgument, "communicator ", name, " is on cuda:", device,
                  ", but the group is on cuda:", gpu_->ordinal());
  }
  if (const int size = communicator.Size(); size > ranks_) {
    throw Failure(Code::kInvalidArgument, "communicator ", name, " has ", size,
                  " ranks, but the group has ", ranks_,
                  ": open the group with its rank, its size and an exchange");
  }
  communicators_.push_back(communicator);
  if (names_.size() < kMaxNames && std::ranges::count(names_, name) == 0) {
    names_.push_back(std::move(name));
  }
  return true;
}

void Registrar::Register(Slab& slab) {
  if (!Owes(slab)) return;
  const Motion motion{
      .topic = Topic::kRegister, .size = slab.size, .layout = communicators_.size()};
  agreement_.Together(motion, [&] { slabs_.AnnounceRegistration(slab, mode_, names_); });
  slab.registered = true;
  // The ranks meet after each one: a rank that failed must not leave the others in the next.
  while (Owes(slab)) {
    agreement_.Together(motion, [&] {
      const CudaDevice::Scope scope(*gpu_);
      slab.registrations.emplace_back(communicators_[slab.registrations.size()], mode_, slab.data,
                                      slab.size, limit_);
      ++registrations_;
    });
  }
}

void Registrar::Deregister(const std::vector<Slab*>& slabs) {
  const auto abandon = [&] { std::ranges::for_each(slabs, [](Slab* slab) { Abandon(*slab); }); };
  if (slabs.empty() || agreement_.rank_lost()) return abandon();
  Bytes size = 0;
  for (const Slab* slab : slabs) size += slab->size;
  try {
    agreement_.Together({.topic = Topic::kQuiesce, .size = size}, [&] {
      for (const Communicator& communicator : communicators_) communicator.AwaitReady(limit_);
      for (Slab* slab : slabs) slabs_.Finish(*slab);
    });
    agreement_.Together({.topic = Topic::kDeregister, .size = size}, [&] {
      const CudaDevice::Scope scope(*gpu_);
      for (Slab* slab : slabs) {
        for (; !slab->registrations.empty(); slab->registrations.pop_back()) {
          slab->registrations.back().Deregister(limit_);
        }
      }
    });
  } catch (...) {
    abandon();
    throw;
  }
  for (Slab* slab : slabs) slab->registered = false;
}

void Registrar::Clear() {
  for (Slab* slab : slabs_.Where([](const Slab& s) { return s.registered; })) Abandon(*slab);
  communicators_.clear();
  names_.clear();
}

void Registrar::Abandon(Slab& slab) {
  slab.mapping->RetireAddresses();
  slab.registrations.clear();
  slab.registered = false;
  slab.unclean = true;
}

}  // namespace commpool::client
