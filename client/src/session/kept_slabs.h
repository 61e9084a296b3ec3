// What a session keeps after the application has let go of it, and gives up when the daemon asks.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "client/src/session/session.h"
#include "common/mutex.h"

namespace commpool::client {

// Faulting in host pages, and pinning them, is many times slower than copying to them. So the slab
// of a parked chunk or of a version stays mapped here after its lease has ended, also while another
// process has the lease, and is in place when it is granted again. A thread lets go of what the
// daemon wants gone, whatever the application is doing. Thread-safe.
class KeptSlabs {
  using Key = std::pair<std::uint64_t, std::uint64_t>;  // The connection, and the slab's id on it.

 public:
  // The mapping of a granted slab, which is kept when this ends. End it before the hold, after
  // which the slab may be granted again.
  class Loan {
   public:
    Loan(std::shared_ptr<KeptSlabs> kept, const Grant& grant);
    Loan(const Loan&) = delete;
    ~Loan();

    // The mapping that was kept, or else the one that `map` makes. The daemon grants a slab only
    // for the use that it had before, so its mapping always has the same type.
    template <typename Mapped>
    std::shared_ptr<Mapped> Take(auto map) {
      if (!mapping_) mapping_ = map();
      return std::static_pointer_cast<Mapped>(mapping_);
    }

   private:
    const std::shared_ptr<KeptSlabs> kept_;
    const Key key_;
    std::shared_ptr<void> mapping_;
  };

  explicit KeptSlabs(std::shared_ptr<Session> session) : session_(std::move(session)) {}
  ~KeptSlabs();

  const std::shared_ptr<Session>& session() const { return session_; }

  // Call it before asking for a slab that may be kept.
  void StartWatching();

  // Holds a version until no name opens it, or the next of that `name` comes here. So the writer
  // can hand it back to a daemon that restarts, and the daemon can tell that the writer still runs.
  void HoldLatest(const std::string& name, std::shared_ptr<const Hold> version);

 private:
  void Watch();
  void LetGo(const Link::Unwanted& unwanted);
  void Unmap(Key key);
  void UnmapAllBefore(std::uint64_t connection);

  const std::shared_ptr<Session> session_;
  Mutex mutex_;
  CondVar ending_;
  bool ended_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::map<Key, std::shared_ptr<void>> idle_ COMMPOOL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<const Hold>> latest_ COMMPOOL_GUARDED_BY(mutex_);
  ScopeGuard report_;
  std::thread watcher_;
};

}  // namespace commpool::client
