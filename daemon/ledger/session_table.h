// The sessions, and which leases each holds.
#pragma once

#include <map>
#include <set>
#include <span>
#include <unordered_map>

#include "daemon/ledger/context.h"
#include "daemon/ledger/deadlines.h"
#include "daemon/ledger/holder_index.h"
#include "daemon/ledger/requests.h"

namespace commpool::daemon {

// What a session's last heartbeat said of each of its groups, by id and rank.
struct GroupUse {
  Bytes live = 0;
  Bytes peak_live = 0;
};
using GroupUses = std::map<std::pair<std::uint64_t, std::uint32_t>, GroupUse>;

// And of one of its regions.
struct RegionUse {
  struct Switch {
    bool resumed;
    Duration wait;
    Duration copy;
    Bytes copied;
  };

  GroupLabel label;
  PoolId pool;
  Bytes size;
  bool suspended;
  std::optional<Switch> last_switch;
};

// A session lists exactly what it holds, and a lease is active for as long as one of its holders is
// heard from. Every SessionId must be that of a session that is open.
class SessionTable {
 public:
  struct Session {
    Process process;
    bool expired = false;
    std::set<LeaseId> requests;
    std::unordered_map<LeaseId, Lease*> leases;  // Hashed, since every release looks here.
    std::set<LeaseId> revoked;
    GroupUses uses;
    std::vector<RegionUse> regions;
    Duration told_ttl{};
    std::uint64_t heard_at = 0;  // Context::uptime at its last heartbeat, if it has sent one.
  };

  explicit SessionTable(Context& context) : context_(context) {}

  const std::unordered_map<SessionId, Session>& all() const { return sessions_; }
  const Session& at(SessionId id) const { return sessions_.at(id); }
  Holder HolderOf(SessionId id) const { return {id, at(id).process.pid}; }
  const HolderIndex& holders() const { return holders_; }

  SessionId Add(Process process);
  // REQUIRES: it holds nothing and asks for nothing.
  void Remove(SessionId id);
  // As Ledger::Heartbeat.
  void Heartbeat(SessionId id, bool told);
  void NoteUses(SessionId id, GroupUses groups, std::vector<RegionUse> regions) {
    sessions_.at(id).uses = std::move(groups);
    sessions_.at(id).regions = std::move(regions);
  }
  // Fences its leases until its next heartbeat.
  void Expire(SessionId id, Cause cause);
  // Does so for each that has been silent for its TTL.
  void ExpireSilent();
  // Processes that started before this uptime ran beside the session, which is ending. A death is
  // noticed too late to go by: the next run may have started since.
  std::uint64_t LastSeen(SessionId id) const;
  std::optional<Time> DeadlineOf(SessionId id) const { return deadlines_.Find(id); }

  // A request is listed until it is answered. These do nothing for an operator's, with no asker.
  void AddRequest(std::optional<Holder> asker, LeaseId id);
  void RemoveRequest(std::optional<Holder> asker, LeaseId id);

  // What a name means to the session.
  Name NameOf(SessionId id, PoolId pool, std::string text, std::string space) const {
    return {pool, at(id).process.tenant, std::move(text), std::move(space)};
  }
  // Throws kNotFound for another session's lease, as for one that does not exist.
  Lease& HeldBy(SessionId session, LeaseId id) const;
  // Throws unless the session may end all these holds.
  void CheckReturns(SessionId session, std::span<const SlabReturn> slabs) const;
  // What the session holds, by id.
  std::vector<Lease*> LeasesOf(SessionId id) const;

  void AddHold(Lease& lease, SessionId id, std::uint32_t count = 1);
  // Forgets the session's last hold. The caller takes it out of `lease.holds`.
  void ForgetHold(const Lease& lease, SessionId id);
  // Call it just before a lease that is still held starts to drain.
  void NoteDraining(const Lease& lease, SessionId session);
  void NoteRevoked(const Lease& lease);

  LeaseState StateOf(const Lease& lease) const;
  // Gives the lease that state, with an event if it is a new one.
  void UpdateState(Lease& lease, Cause cause);

 private:
  void SetExpired(SessionId id, bool expired, Cause cause);

  Context& context_;
  std::uint64_t last_session_ = 0;
  std::unordered_map<SessionId, Session> sessions_;
  Deadlines<SessionId> deadlines_;
  HolderIndex holders_;
};

}  // namespace commpool::daemon
