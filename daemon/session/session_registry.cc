#include "daemon/session/session_registry.h"

#include <utility>

#include "common/random.h"
#include "daemon/base/log.h"

namespace commpool::daemon {
namespace {

// How many TTLs a restored holder that cannot be seen from here has to reconnect.
constexpr int kUnseenGraceTtls = 6;
constexpr std::chrono::milliseconds kExecCheckPeriod(100);

}  // namespace

SessionRegistry::SessionRegistry(EventLoop& loop, Engine& engine, ExecLocks exec_locks)
    : loop_(loop),
      engine_(engine),
      exec_locks_(std::move(exec_locks)),
      exec_check_(loop, kExecCheckPeriod, [this] { EndReplacedProcesses(); }) {
  std::vector<SessionId> dead;
  for (const auto& [id, session] : engine_.ledger().sessions()) {
    by_token_.emplace(session.process.token, id);
    disconnected_.insert(id);
    Member& member = members_[id];
    if (session.process.pid == 0) {
      member.grace.emplace(loop_, kUnseenGraceTtls * engine_.ledger().lease_ttl(), [this, id = id] {
        Log(Level::kWarning, "a holder whose process cannot be seen from here has not come back ",
            "since the restart, and counts as dead. Run the daemon in the host's PID namespace.");
        OnDeath(id);
      });
    } else if (std::optional<Peer> peer = Peer::Find(session.process)) {
      member.watch = WatchFor(id, std::move(*peer));
    } else {
      dead.push_back(id);
    }
  }
  for (const SessionId id : dead) OnDeath(id);
}

SessionId SessionRegistry::Join(Peer peer, std::uint64_t token, std::uint64_t exec_lock,
                                Task evict) {
  std::optional<SessionId> id = Find(peer.process, token);
  if (id && members_.at(*id).evict) {
    // This refuses the old connection's requests, so it comes while that can still hear of it.
    const Task evict_old = members_.at(*id).evict;
    Disconnected(*id);
    evict_old();
    id = Find(peer.process, token);
  }
  if (id) {
    std::unique_ptr<DeathWatch> watch = WatchFor(*id, std::move(peer));
    Member& member = members_.at(*id);
    member.watch = std::move(watch);
    member.grace.reset();
    engine_.Apply([&](Ledger& ledger) { ledger.Heartbeat(*id); });
  } else {
    peer.process.token = RandomId();
    peer.process.exec_lock = exec_locks_.Find(exec_lock);
    engine_.Apply([&](Ledger& ledger) { id = ledger.OpenSession(peer.process); });
    by_token_.emplace(peer.process.token, *id);
    try {
      members_[*id].watch = WatchFor(*id, std::move(peer));
    } catch (const Failure&) {
      Close(*id, Cause::kDisconnected);
      throw;
    }
  }
  members_.at(*id).evict = std::move(evict);
  disconnected_.erase(*id);
  return *id;
}

void SessionRegistry::Disconnected(SessionId id) {
  const std::uint64_t token = TokenOf(id);
  bool holds = false;
  engine_.Apply([&](Ledger& ledger) { holds = ledger.Disconnect(id); });
  if (!holds) return Forget(id, token);
  Member& member = members_.at(id);
  member.evict = nullptr;
  disconnected_.insert(id);
  if (member.watch->sees()) return;
  Log(Level::kWarning, "a client's process cannot be seen from here, so the closing of its ",
      "socket counts as its death. Run the daemon in the host's PID namespace.");
  Close(id, member.ending);
}

std::unique_ptr<DeathWatch> SessionRegistry::WatchFor(SessionId id, Peer peer) {
  return std::make_unique<DeathWatch>(loop_, std::move(peer), [this, id] { OnDeath(id); });
}

// The token alone would do, were it not that a forked child knows it too. The tenant may differ,
// since a process can be moved to another cgroup.
std::optional<SessionId> SessionRegistry::Find(const Process& process, std::uint64_t token) const {
  const auto found = by_token_.find(token);
  if (found == by_token_.end()) return std::nullopt;
  const Process& known = engine_.ledger().sessions().at(found->second).process;
  const bool same = known.pid == 0
                        ? known.tenant == process.tenant
                        : known.pid == process.pid && known.start_time == process.start_time;
  return same ? std::optional(found->second) : std::nullopt;
}

void SessionRegistry::EndReplacedProcesses() {
  for (const SessionId id : std::set(disconnected_)) {
    if (exec_locks_.IsReleased(engine_.ledger().sessions().at(id).process.exec_lock)) OnDeath(id);
  }
}

void SessionRegistry::OnDeath(SessionId id) {
  const Task evict = members_.at(id).evict;
  Close(id, members_.at(id).ending);
  if (evict) evict();
}

void SessionRegistry::Close(SessionId id, Cause cause) {
  const std::uint64_t token = TokenOf(id);
  if (cause == Cause::kHolderDied) engine_.NoteDeath(id);
  engine_.Apply([&](Ledger& ledger) { ledger.CloseSession(id, cause); });
  Forget(id, token);
}

void SessionRegistry::Forget(SessionId id, std::uint64_t token) {
  by_token_.erase(token);
  members_.erase(id);
  disconnected_.erase(id);
}

std::uint64_t SessionRegistry::TokenOf(SessionId id) const {
  return engine_.ledger().sessions().at(id).process.token;
}

}  // namespace commpool::daemon
