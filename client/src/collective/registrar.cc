#include "client/src/collective/registrar.h"

#include <algorithm>

#include "client/src/base/warning.h"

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
    const MutexLock lock(describing_);
    communicators_.push_back({std::move(registrations), use.several_nodes});
  }
  if (names_.size() < kMaxNames && std::ranges::count(names_, name) == 0) {
    names_.push_back(std::move(name));
  }
  for (const char* obstacle : RegistrationObstacles(use)) WarnOnce(obstacle);
}

commpool_registration_info Registrar::Describe(void* communicator) const {
  const MutexLock lock(describing_);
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

std::vector<SlabId> Registrar::registered() const {
  std::vector<SlabId> ids;
  ids.reserve(by_slab_.size());
  for (const auto& [id, entries] : by_slab_) ids.push_back(id);
  return ids;
}

bool Registrar::Owes(SlabId slab) const {
  return (IsRegistered(slab) ? by_slab_.at(slab).size() : 0) < communicators_.size();
}

bool Registrar::Took(SlabId slab) const {
  const auto took = [](const auto& entry) { return entry->mode() != Mode::kNone; };
  return IsRegistered(slab) && std::ranges::any_of(by_slab_.at(slab), took);
}

void Registrar::Register(Slab& slab) {
  if (!Owes(slab.id())) return;
  const Proposal proposal{
      .operation = Operation::kRegister, .size = slab.size(), .layout = communicators_.size()};
  agreement_.RunCollective(proposal, [&] { slabs_.AnnounceRegistration(slab, mode_, names_); });
  by_slab_[slab.id()];
  // The ranks meet after each one: a rank that failed must not leave the others in the next.
  while (Owes(slab.id())) agreement_.RunCollective(proposal, [&] { RegisterNext(slab); });
}

void Registrar::RegisterNext(Slab& slab) {
  const CudaDevice::Scope scope(*gpu_);
  auto& entries = by_slab_.at(slab.id());
  Added& added = communicators_[entries.size()];
  added.registrations->Add(mode_, slab.data(), slab.size(), limit_, entries);
  {
    const MutexLock lock(describing_);
    added.took = entries.back()->mode();
  }
  ++registrations_;
  if (mode_ != Mode::kSymmetric || added.took == Mode::kSymmetric) return;
  WarnOnce(
      "NCCL has no windows for a communicator, so its slabs are registered locally instead. "
      "Windows need peer access between the GPUs of a node, and either one NVLink domain or "
      "GPU-initiated networking");
  const auto is_window = [](const auto& entry) { return entry->mode() == Mode::kSymmetric; };
  if (!Owes(slab.id()) && std::ranges::none_of(entries, is_window)) {
    slabs_.AnnounceRegistration(slab, Mode::kLocal, names_);
  }
}

void Registrar::Deregister(const std::vector<SlabId>& slabs) {
  if (slabs.empty() || agreement_.rank_lost()) return Abandon(slabs);
  Bytes size = 0;
  for (const SlabId id : slabs) size += slabs_.at(id).size();
  try {
    agreement_.RunCollective({.operation = Operation::kQuiesce, .size = size}, [&] {
      for (const SlabId id : slabs) {
        for (const auto& entry : by_slab_.at(id)) entry->AwaitReady(limit_);
        slabs_.Finish(slabs_.at(id));
      }
    });
    agreement_.RunCollective({.operation = Operation::kDeregister, .size = size}, [&] {
      const CudaDevice::Scope scope(*gpu_);
      for (const SlabId id : slabs) {
        for (auto& entries = by_slab_.at(id); !entries.empty(); entries.pop_back()) {
          entries.back()->Deregister(limit_);
        }
      }
    });
  } catch (...) {
    Abandon(slabs);
    throw;
  }
  for (const SlabId id : slabs) by_slab_.erase(id);
}

void Registrar::Clear() {
  Abandon(registered());
  names_.clear();
  std::vector<Added> forgotten;
  const MutexLock lock(describing_);
  communicators_.swap(forgotten);
}

void Registrar::Abandon(const std::vector<SlabId>& slabs) {
  for (const SlabId id : slabs) {
    Slab& slab = slabs_.at(id);
    slab.Quarantine();
    slab.MarkUnclean();
    for (const auto& entry : by_slab_.at(id)) {
      slab.LeaveWith([entry](std::shared_ptr<void> rest) { entry->Keep(std::move(rest)); });
    }
    by_slab_.erase(id);
  }
}

}  // namespace commpool::client
