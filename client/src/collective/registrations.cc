#include "client/src/collective/registrations.h"

#include <map>

#include "client/src/memory/cuda_device.h"

namespace commpool::client {
namespace {

// From this release on, NCCL unmaps its peers' memory and its windows when a communicator ends.
constexpr int kFirstNcclToLetGo = 22907;

// Guarded by HoldOffFork(), and never destroyed.
std::map<void*, std::weak_ptr<Registrations>>& ByCommunicator() {
  static auto* const all = new std::map<void*, std::weak_ptr<Registrations>>;
  return *all;
}

}  // namespace

void Registrations::Entry::AwaitReady(Seconds limit) const {
  if (mode() != Mode::kNone || lost_) owner_->communicator_.AwaitReady(limit);
}

void Registrations::Entry::Deregister(Seconds limit) {
  if (mode() == Mode::kNone) return;
  if (handle_ != nullptr) owner_->communicator_.Deregister(mode(), handle_, limit);
  owner_->Forget(*this);
}

void Registrations::Entry::Keep(std::shared_ptr<void> slab) {
  const MutexLock lock(owner_->mutex_);
  if (mode() != Mode::kNone) kept_ = std::move(slab);
}

std::shared_ptr<Registrations> Registrations::Of(void* communicator) {
  if (std::shared_ptr<Registrations> found = Find(communicator)) return found;
  auto created = std::make_shared<Registrations>(communicator);
  const auto lock = HoldOffFork();
  ByCommunicator()[communicator] = created;
  return created;
}

std::shared_ptr<Registrations> Registrations::Find(void* communicator) {
  const auto lock = HoldOffFork();
  const auto entry = ByCommunicator().find(communicator);
  auto found = entry == ByCommunicator().end() ? nullptr : entry->second.lock();
  return found && found->fork_guard_.IsHere() ? found : nullptr;
}

bool Registrations::empty() const {
  const MutexLock lock(mutex_);
  return entries_.empty();
}

void Registrations::Add(Mode mode, void* data, Bytes size, Seconds limit,
                        std::vector<std::shared_ptr<Entry>>& entries) {
  Entry& entry = *entries.emplace_back(std::make_shared<Entry>());
  entry.owner_ = shared_from_this();
  entry.mode_ = mode;
  {
    const MutexLock lock(mutex_);
    entries_.push_back(entries.back());
  }
  try {
    communicator_.Register(mode, data, size, &entry.handle_, limit);
    if (entry.handle_ == nullptr && mode == Mode::kSymmetric) {
      entry.mode_ = Mode::kLocal;
      communicator_.Register(Mode::kLocal, data, size, &entry.handle_, limit);
    }
  } catch (const Failure& failure) {
    if (entry.handle_ == nullptr && failure.code() != Code::kTimeout) Forget(entry);
    throw;
  }
  if (entry.handle_ == nullptr) Forget(entry);
}

void Registrations::DeregisterAll(Seconds limit) {
  const std::list<std::shared_ptr<Entry>> entries = Snapshot();
  communicator_.AwaitReady(limit);
  const CudaDevice device(communicator_.Device());
  const CudaDevice::Scope scope(device);
  const RelaxedCapture relaxed;
  for (const std::shared_ptr<Entry>& entry : entries) entry->Deregister(limit);
}

void Registrations::NoteEnded() {
  communicator_.NoteEnded();
  {
    const auto lock = HoldOffFork();
    ByCommunicator().erase(key_);  // A new communicator may get the address.
  }
  const std::list<std::shared_ptr<Entry>> entries = Snapshot();
  if (entries.empty() || NcclVersion() < kFirstNcclToLetGo) return;
  const RelaxedCapture relaxed;
  for (const std::shared_ptr<Entry>& entry : entries) {
    entry->lost_ = true;
    Forget(*entry);
  }
}

// A copy, since Forget() changes the list.
std::list<std::shared_ptr<Registrations::Entry>> Registrations::Snapshot() const {
  const MutexLock lock(mutex_);
  return entries_;
}

// REQUIRES: the caller has a reference to `entry`.
void Registrations::Forget(Entry& entry) {
  std::shared_ptr<void> slab;  // It goes back once the lock is free.
  const MutexLock lock(mutex_);
  entry.mode_ = Mode::kNone;
  slab = std::move(entry.kept_);
  entries_.remove_if([&](const auto& listed) { return listed.get() == &entry; });
}

}  // namespace commpool::client
