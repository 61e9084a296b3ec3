#include "client/src/collective/registrar.h"

#include <algorithm>

#include "client/src/collective/advice.h"

namespace commpool::client {
namespace {

// FSDP2 makes a communicator for each unit that it reshards to fewer ranks.
constexpr std::size_t kMaxCommunicators = 1024;
// The names go to the daemon in one packet, and are only for operators to read.
constexpr std::size_t kMaxNames = 64;

}  // namespace

void Registrar::Add(void* handle, std::string name) {
  if (gpu_ == nullptr) {
    throw Failure(Code::kInvalidArgument, "NCCL cannot register a host group's slabs");
  }
  if (!enabled()) return;
  std::shared_ptr<Registrations> registrations = Registrations::Of(handle);
  if (std::ranges::count(communicators_, registrations, &Added::registrations) > 0) return;
  const Communicator& communicator = registrations->communicator();
  if (communicators_.size() == kMaxCommunicators) {
    throw Failure(Code::kInvalidArgument, "a group takes at most ", kMaxCommunicators,
                  " communicators");
  }
  communicator.AwaitReady(limit_);
  if (const int device = communicator.Device(); device != gpu_->ordinal()) {
    throw Failure(Code::kInvalidArgument, "communicator ", name, " is on cuda:", device,
                  ", but the group is on cuda:", gpu_->ordinal());
  }
  const int size = communicator.Size();
  if (size > ranks_) {
    throw Failure(Code::kInvalidArgument, "communicator ", name, " has ", size,
                  " ranks, but the group has ", ranks_,
                  ": open the group with its rank, its size and an exchange");
  }
  // A communicator with more ranks than share this daemon must leave the node.
  const NcclUse use{mode_ == Mode::kSymmetric, size > agreement_.local_ranks(), NcclVersion()};
  {
    const std::lock_guard lock(describing_);
    communicators_.push_back({std::move(registrations), use.several_nodes});
  }
  if (names_.size() < kMaxNames && std::ranges::count(names_, name) == 0) {
    names_.push_back(std::move(name));
  }
  for (const char* obstacle : RegistrationObstacles(use)) WarnOnce(obstacle);
}

commpool_registration_info Registrar::Describe(void* communicator) const {
  const std::lock_guard lock(describing_);
  const auto added =
      std::ranges::find(communicators_, Registrations::Find(communicator), &Added::registrations);
  if (added == communicators_.end()) {
    throw Failure(Code::kNotFound, "the group does not register with that communicator");
  }
  const int version = NcclVersion();
  const auto first_obstacle = [&](bool windows) {
    const auto obstacles = RegistrationObstacles({windows, added->several_nodes, version});
    return obstacles.empty() ? nullptr : obstacles.front();
  };
  return {.registration = added->took ? static_cast<commpool_registration>(*added->took)
                                      : COMMPOOL_REGISTRATION_DEFAULT,
          .nccl_version = version,
          .local_obstacle = first_obstacle(false),
          .window_obstacle = first_obstacle(true)};
}

void Registrar::Register(Slab& slab) {
  if (!Owes(slab)) return;
  const Proposal proposal{
      .operation = Operation::kRegister, .size = slab.size, .layout = communicators_.size()};
  agreement_.RunCollective(proposal, [&] { slabs_.AnnounceRegistration(slab, mode_, names_); });
  slab.registered = true;
  // The ranks meet after each one: a rank that failed must not leave the others in the next.
  while (Owes(slab)) agreement_.RunCollective(proposal, [&] { RegisterNext(slab); });
}

void Registrar::RegisterNext(Slab& slab) {
  const CudaDevice::Scope scope(*gpu_);
  Added& added = communicators_[slab.registrations.size()];
  added.registrations->Add(mode_, slab.data, slab.size, limit_, slab.registrations);
  {
    const std::lock_guard lock(describing_);
    added.took = slab.registrations.back()->mode();
  }
  ++registrations_;
  if (mode_ != Mode::kSymmetric || added.took == Mode::kSymmetric) return;
  WarnOnce(
      "NCCL has no windows for a communicator, so its slabs are registered locally instead. "
      "Windows need peer access between the GPUs of a node, and either one NVLink domain or "
      "GPU-initiated networking");
  const auto is_window = [](const auto& entry) { return entry->mode() == Mode::kSymmetric; };
  if (!Owes(slab) && std::ranges::none_of(slab.registrations, is_window)) {
    slabs_.AnnounceRegistration(slab, Mode::kLocal, names_);
  }
}

void Registrar::Deregister(const std::vector<Slab*>& slabs) {
  const auto abandon = [&] { std::ranges::for_each(slabs, [](Slab* slab) { Abandon(*slab); }); };
  if (slabs.empty() || agreement_.rank_lost()) return abandon();
  Bytes size = 0;
  for (const Slab* slab : slabs) size += slab->size;
  try {
    agreement_.RunCollective({.operation = Operation::kQuiesce, .size = size}, [&] {
      for (Slab* slab : slabs) {
        for (const auto& registration : slab->registrations) registration->AwaitReady(limit_);
        slabs_.Finish(*slab);
      }
    });
    agreement_.RunCollective({.operation = Operation::kDeregister, .size = size}, [&] {
      const CudaDevice::Scope scope(*gpu_);
      for (Slab* slab : slabs) {
        for (; !slab->registrations.empty(); slab->registrations.pop_back()) {
          slab->registrations.back()->Deregister(limit_);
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
  names_.clear();
  std::vector<Added> forgotten;
  const std::lock_guard lock(describing_);
  communicators_.swap(forgotten);
}

void Registrar::Abandon(Slab& slab) {
  slab.mapping->RetireAddresses();
  slab.abandoned.insert(slab.abandoned.end(), slab.registrations.begin(), slab.registrations.end());
  slab.registrations.clear();
  slab.registered = false;
  slab.unclean = true;
}

}  // namespace commpool::client
