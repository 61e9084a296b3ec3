// The open sessions, and the processes behind them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "daemon/base/event_loop.h"
#include "daemon/engine/engine.h"
#include "daemon/session/exec_locks.h"
#include "daemon/session/peer.h"

namespace commpool::daemon {

// A session outlives its connection, and its daemon, for as long as its process lives and holds
// leases. The registry ends it when that process dies or calls `exec`. Use it on the loop, outside
// the engine's callbacks.
class SessionRegistry {
 public:
  // Takes over the sessions that the engine has restored, and ends those of the dead.
  SessionRegistry(EventLoop& loop, Engine& engine, ExecLocks exec_locks = ExecLocks());

  // Returns the peer's session of that token, or a new one. `evict` must destroy the connection,
  // with no further call here: its process has died, or has connected again.
  SessionId Join(Peer peer, std::uint64_t token, std::uint64_t exec_lock, Task evict);

  // The connection has ended, with a goodbye or without.
  void Goodbye(SessionId id) { Close(id, Cause::kReleased); }
  void Disconnected(SessionId id);

  // When its process ends, that is no death.
  void NoteExiting(SessionId id) { members_.at(id).ending = Cause::kHolderExited; }

 private:
  struct Member {
    std::unique_ptr<DeathWatch> watch;
    Task evict;  // Null while it has no connection.
    std::optional<Ticker> grace;
    Cause ending = Cause::kHolderDied;
  };

  std::unique_ptr<DeathWatch> WatchFor(SessionId id, Peer peer);
  std::optional<SessionId> Find(const Process& process, std::uint64_t token) const;
  void EndReplacedProcesses();
  void OnDeath(SessionId id);
  void Close(SessionId id, Cause cause);
  void Forget(SessionId id, std::uint64_t token);
  std::uint64_t TokenOf(SessionId id) const;

  EventLoop& loop_;
  Engine& engine_;
  std::unordered_map<SessionId, Member> members_;
  std::unordered_map<std::uint64_t, SessionId> by_token_;
  std::set<SessionId> disconnected_;
  const ExecLocks exec_locks_;
  Ticker exec_check_;
};

}  // namespace commpool::daemon
