#include "client/src/session/kept_slabs.h"

#include <algorithm>
#include <vector>

namespace commpool::client {

KeptSlabs::Loan::Loan(std::shared_ptr<KeptSlabs> kept, const Grant& grant)
    : kept_(std::move(kept)), key_(grant.connection, grant.slab) {
  const MutexLock lock(kept_->mutex_);
  if (auto idle = kept_->idle_.extract(key_)) mapping_ = std::move(idle.mapped());
}

KeptSlabs::Loan::~Loan() {
  if (!mapping_) {
    kept_->Unmap(key_);
    return;
  }
  const MutexLock lock(kept_->mutex_);
  kept_->idle_[key_] = std::move(mapping_);
}

KeptSlabs::~KeptSlabs() {
  {
    const MutexLock lock(mutex_);
    ended_ = true;
  }
  ending_.NotifyAll();
  if (watcher_.joinable()) watcher_.join();
  UnmapAllBefore(UINT64_MAX);
}

void KeptSlabs::StartWatching() {
  const MutexLock lock(mutex_);
  if (watcher_.joinable()) return;
  report_ = session_->Report([] { return KeepsSlabs{}; });
  watcher_ = StartQuietThread("commpool-keep", [this] { Watch(); });
}

void KeptSlabs::HoldLatest(const std::string& name, std::shared_ptr<const Hold> version) {
  const MutexLock lock(mutex_);
  latest_[name].swap(version);  // The one before is released once the lock is free.
}

// A new daemon knows of no idle slab, so they go with the connection.
void KeptSlabs::Watch() {
  const MutexLock lock(mutex_);
  while (!ended_ && !Exiting()) {
    mutex_.Unlocked([&] {
      LetGo(session_->TakeUnwanted());
      const std::uint64_t connection = session_->connection();
      UnmapAllBefore(session_->reachable() ? connection : connection + 1);
    });
    if (!ended_) ending_.WaitFor(mutex_, RunningTimeout::kSlice);
  }
}

void KeptSlabs::LetGo(const Link::Unwanted& unwanted) {
  for (const std::uint64_t slab : unwanted.slabs) Unmap({unwanted.connection, slab});
  std::vector<std::shared_ptr<const Hold>> ended;  // Released once the lock is free.
  const MutexLock lock(mutex_);
  std::erase_if(latest_, [&](const auto& entry) {
    const std::uint64_t id = entry.second->lease_id();
    if (id != 0 && std::ranges::count(unwanted.unpublished, id) == 0) return false;
    ended.push_back(entry.second);
    return true;
  });
}

void KeptSlabs::Unmap(Key key) {
  if (Exiting()) return;
  decltype(idle_)::node_type idle;
  {
    const MutexLock lock(mutex_);
    idle = idle_.extract(key);
  }
  idle = {};
  session_->SayUnmapped(key.first, key.second);
}

void KeptSlabs::UnmapAllBefore(std::uint64_t connection) {
  std::vector<Key> keys;
  {
    const MutexLock lock(mutex_);
    for (auto it = idle_.begin(); it != idle_.end() && it->first.first < connection; ++it) {
      keys.push_back(it->first);
    }
  }
  for (const Key& key : keys) Unmap(key);
}

}  // namespace commpool::client
