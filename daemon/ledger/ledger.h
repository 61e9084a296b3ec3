// The accounts of a node: who holds every byte of every pool.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/deadlines.h"
#include "daemon/ledger/drains.h"
#include "daemon/ledger/lease.h"
#include "daemon/ledger/pool.h"

namespace commpool::daemon {

struct LedgerOptions {
  std::vector<PoolSpec> pools;
  Duration lease_ttl;
  Duration warm_for;  // Zero keeps no slab warm.
};

struct SlabReturn {
  LeaseId lease;
  bool unclean = false;
};

// A process asks for a slab.
struct SessionRequest {
  SessionId session;
  PoolId pool;
  Bytes size;
  GroupLabel group;
  Origin origin = Origin::kDaemon;
  Duration timeout{};
  std::vector<SlabReturn> trade;  // Leases to end first. Their room goes to this request.
};

// An operator asks for a lease that only its TTL holds.
struct OperatorRequest {
  PoolId pool;
  Bytes size;
  std::string tenant;
  std::string name;
  Duration ttl;
};

// Thrown where the tenant already has a lease of that name in the pool.
class NameTaken : public Failure {
 public:
  using Failure::Failure;
};

// Takes events and answers with effects. It does no I/O and reads no clock.
//
// A call either throws Failure and changes nothing, or succeeds and may add to the effects, which
// the caller takes and carries out in order. A call takes O(log n) for each lease that it changes.
// Every SessionId must be that of a session that is open. Not thread-safe.
class Ledger {
 public:
  // Waiters cost no pool bytes, so nothing else would bound them.
  static constexpr std::size_t kMaxWaitersPerSession = 1024;

  explicit Ledger(const LedgerOptions& options);
  Ledger(const Ledger&) = delete;

  Effects TakeEffects() { return std::exchange(effects_, {}); }

  // Sets the time for later calls, and acts on every deadline up to it. Time never goes back.
  void Advance(Time now);

  // Sessions.

  SessionId OpenSession(int pid, std::string tenant);
  // The process has spoken. Renews its leases, and brings back those that had expired.
  void Heard(SessionId id);
  // The socket has closed, but the process may live and use its slabs. Refuses its requests and
  // fences its leases. If it has none, closes the session and returns false.
  bool Disconnect(SessionId id);
  // The process has said goodbye (Cause::kReleased) or died (Cause::kHolderDied). Refuses its
  // requests, and ends its holds as unclean.
  void CloseSession(SessionId id, Cause cause);

  // Requests. Each is answered, at once or later, by one Event with Cause::kGranted or by one
  // Refusal, either of which bears the id returned here.

  LeaseId Request(SessionRequest request);
  LeaseId Request(OperatorRequest request);

  // What a holder does to its leases.

  // Returns the slab that the deposited fd stands for.
  SlabId Deposit(SessionId session, LeaseId id);
  void Register(SessionId session, LeaseId id, Registration registration,
                std::vector<std::string> communicators);
  void Release(SessionId session, std::span<const SlabReturn> slabs);

  // What an operator does to any lease.

  void Renew(LeaseId id, std::optional<Duration> ttl);
  void Release(LeaseId id);
  // Returns the lease in its new state, since it may have ended.
  Lease Revoke(LeaseId id);

  // The outcomes of CreateSlab and FreeSlab.

  void SlabCreated(PoolId pool, SlabId slab);
  void SlabFailed(PoolId pool, SlabId slab, const Failure& why);
  void SlabFreed(PoolId pool, SlabId slab);

  // Questions. Those that take a name or an id from outside throw kNotFound.

  const std::vector<Pool>& pools() const { return pools_; }
  const Pool& pool(PoolId id) const { return pools_.at(Number(id)); }
  PoolId FindPool(std::string_view name) const;
  const std::map<LeaseId, Lease>& leases() const { return leases_; }
  const Lease& FindLease(LeaseId id) const;
  const std::set<LeaseId>& RevokedLeases(SessionId id) const { return sessions_.at(id).revoked; }
  // Nullopt if the lease's TTL no longer counts down.
  std::optional<Duration> TtlRemaining(const Lease& lease) const;
  Duration lease_ttl() const { return lease_ttl_; }

 private:
  using RankKey = std::tuple<PoolId, std::uint64_t, std::uint32_t>;  // Pool, group id, rank.
  using NameKey = std::tuple<PoolId, std::string, std::string>;      // Pool, tenant, name.

  struct Session {
    int pid;
    std::string tenant;
    bool expired = false;
    std::set<LeaseId> requests;
    std::unordered_map<LeaseId, Lease*> leases;  // Hashed, since every release looks here.
    std::set<LeaseId> revoked;
    std::map<RankKey, int> slabs_by_rank;  // Never zero.
  };

  enum class Slab { kDestroy, kMayKeep };

  static RankKey RankOf(const Lease& lease);
  static NameKey NameOf(const Lease& lease);
  Pool& PoolOf(const Lease& lease) { return pools_[Number(lease.pool)]; }

  // In ledger_requests.cc: from a request to its answer.
  Lease& NewRequest(PoolId pool, Bytes size, std::string tenant);
  void EndTraded(const Lease& request, std::span<const SlabReturn> trade);
  void RefuseForRoom(const Lease& request, std::string_view advice);
  void TimeOut(LeaseId id);
  void RefuseAll(Session& session);
  void Refuse(const Lease& request, Failure why);
  void Settle();
  void Grant(Pool::Ready ready);

  // In ledger.cc: from a grant to the end of the lease.
  static std::vector<Lease*> InOrder(const Session& session);
  Lease& HeldBy(SessionId session, LeaseId id);
  Lease& NotDraining(LeaseId id);
  Lease& HeldByTtl(LeaseId id, std::string_view advice);
  void CheckReturns(SessionId session, std::span<const SlabReturn> slabs);
  void SetExpired(Session& session, bool expired, Cause cause);
  void LetGo(Lease& lease, bool clean, Slab slab, Cause cause);
  void End(Lease& lease, Slab slab, Cause cause);

  const Duration lease_ttl_;
  const Duration warm_for_;
  Time now_;
  std::uint64_t last_lease_ = 0;
  std::uint64_t last_session_ = 0;
  Effects effects_;

  std::vector<Pool> pools_;
  std::unordered_map<SessionId, Session> sessions_;
  std::map<LeaseId, Lease> requests_;  // Not yet answered. The pools point into this.
  std::map<LeaseId, Lease> leases_;
  std::map<NameKey, LeaseId> names_;  // Of requests too.
  Drains drains_;

  Deadlines<SessionId> session_deadlines_;
  Deadlines<LeaseId> lease_deadlines_;  // Of leases with no holder.
  Deadlines<LeaseId> wait_deadlines_;
};

}  // namespace commpool::daemon
