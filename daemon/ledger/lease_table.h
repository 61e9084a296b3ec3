// The life of a lease, from its grant to its end.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/ledger/accounts.h"
#include "daemon/ledger/drains.h"
#include "daemon/ledger/name_table.h"

namespace commpool::daemon {

// A lease ends with its last hold, unless it has to drain. The methods that Ledger has too are
// documented there.
class LeaseTable {
 public:
  using Leases = std::map<LeaseId, Lease>;

  enum class Slab { kDestroy, kMayKeep };

  LeaseTable(Context& context, SessionTable& sessions, NameTable& names)
      : context_(context), sessions_(sessions), names_(names) {}

  const Leases& all() const { return leases_; }
  const Lease& Find(LeaseId id) const;
  std::optional<Duration> TtlRemaining(const Lease& lease) const;

  // Takes over the lease of a request that is ready.
  void Grant(Lease&& wanted, SlabId slab);
  // Adds the room of a request that is ready to the claim that it is for, and answers it.
  void Merge(const RoomRequest& request);
  // Makes a lease that is only room smaller, or leaves it as large as it is.
  void Shrink(Lease& claim, Bytes size, Bytes leaving, bool lazy);
  // Ends the laziness of the claims that a promise keeps. They take its place in the order.
  void Keep(const RoomRequest& promise);
  // Answers a request that is ready, and has come to need no room.
  void AnswerWithNothing(const Lease& wanted);
  // Makes a promise one that nobody can draw on.
  void Break(LeaseId id);
  // The GPUs of the departures that have ended since the last call.
  std::vector<PoolId> TakeDeparted() { return std::exchange(departed_, {}); }
  // Ends one hold of a process.
  void DropHold(Lease& lease, SessionId session, bool clean, Slab slab, Cause cause);
  // Ends all the session's holds, as unclean.
  void DropHolds(SessionId session, Cause cause);
  // Ends the publications whose TTL has passed.
  void EndExpired();

  const Lease& CheckDeposit(SessionId session, LeaseId id) const;
  SlabId Deposit(SessionId session, LeaseId id);
  void Register(SessionId session, LeaseId id, Registration registration,
                std::vector<std::string> communicators);
  void Abandon(SessionId session, LeaseId id);
  void Publish(SessionId session, LeaseId id, bool writable);
  const Lease& Join(SessionId session, const Name& name, LeaseId draft);
  void Unlink(const Name& name, std::optional<LeaseId> only);
  void Release(SessionId session, std::span<const SlabReturn> slabs);
  void Renew(LeaseId id, std::optional<Duration> ttl);
  void Release(LeaseId id);
  Lease Revoke(LeaseId id);

  // Charges a lease of an earlier daemon, room or not. `holds` are sessions and their counts.
  void Restore(Lease saved, const std::vector<std::pair<SessionId, std::uint32_t>>& holds);
  // Ends the restored leases that nobody holds, and whose slab or name has gone.
  void EndLost();

 private:
  Lease& NotDraining(LeaseId id);
  Lease& HeldByTtl(LeaseId id, std::string_view advice);
  void DropName(Lease& lease, std::string_view why);
  void Forget(const Lease& wanted);
  void TakeName(Lease& draft);
  // With no version to follow it.
  void Unpublish(Lease& lease, Cause cause, std::string_view why);
  void EndPublication(Lease& lease, Cause cause, std::string_view why);
  void End(Lease& lease, Slab slab, Cause cause);

  Context& context_;
  SessionTable& sessions_;
  NameTable& names_;
  Leases leases_;
  Deadlines<LeaseId> deadlines_;  // Of leases that their TTL holds.
  Drains drains_;
  std::vector<PoolId> departed_;
};

}  // namespace commpool::daemon
