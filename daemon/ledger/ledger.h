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

#include "daemon/ledger/accounts.h"
#include "daemon/ledger/deadlines.h"
#include "daemon/ledger/drains.h"
#include "daemon/ledger/holders.h"
#include "daemon/ledger/lease.h"
#include "daemon/ledger/policy.h"
#include "daemon/ledger/pool.h"
#include "daemon/ledger/queue.h"
#include "daemon/ledger/tenants.h"

namespace commpool::daemon {

struct LedgerOptions {
  std::vector<PoolSpec> pools;
  Duration lease_ttl;
  Duration warm_for;  // Zero keeps no slab warm.
  Limits limits;
  Rules rules;  // Quotas and shares.
};

struct SlabReturn {
  LeaseId lease;
  bool unclean = false;
};

// A process asks for a lease of any kind but Kind::kManual.
struct SessionRequest {
  SessionId session;
  PoolId pool;
  Bytes size;
  GroupLabel group;
  Origin origin = Origin::kDaemon;
  Duration timeout{};
  std::vector<SlabReturn> trade;  // Holds to end first. Their room goes to this request.
  Kind kind = Kind::kGroup;
  std::optional<LeaseId> claim;  // One to shrink first. Its room goes to this request.
  Gang gang;                     // Of a claim.
  std::string name;              // Of a buffer or a hand-off.
  Duration ttl{};                // Of a buffer.
  Bytes for_slab = 0;            // Of a claim that is a top-up: see session.proto.
};

// An operator asks for a lease that its TTL holds.
struct OperatorRequest {
  PoolId pool;
  Bytes size;
  std::string tenant;
  std::string name;
  Duration ttl;
};

// A process asks for a hold on a named lease.
struct OpenRequest {
  SessionId session;
  PoolId pool;
  std::string name;
  OpenMode mode = OpenMode::kRead;
  Duration timeout{};
};

// A request that waits for room or, if its size is 0 and it has a name, for that name.
struct Waiter {
  Lease request;
  Time since;
  Time until;
};

// What a session's last heartbeat said of each of its groups, by id and rank.
struct GroupUse {
  Bytes live = 0;
  Bytes peak_live = 0;
};
using GroupUses = std::map<std::pair<std::uint64_t, std::uint32_t>, GroupUse>;

// Takes events and answers with effects. It does no I/O and reads no clock.
//
// A call either throws Failure and changes nothing, or succeeds and may add to the effects, which
// the caller takes and carries out in order. A call takes O(log n) for each lease that it changes,
// and one that frees room also walks the queue. Every SessionId must be that of a session that is
// open. Not thread-safe.
class Ledger {
 public:
  // How long a request that has its room may wait for the daemon's own creates and frees. Freeing
  // 100 GiB of host pages takes about 20 s.
  static constexpr std::chrono::seconds kSlabWorkLimit{45};
  // How long after a restart the waiters have to ask again. The library takes a tenth of a second.
  static constexpr std::chrono::seconds kPlacesKeptFor{2};
  // How many times one session may have one buffer open.
  static constexpr std::uint32_t kMaxOpens = 65'536;

  struct Session {
    Process process;
    bool expired = false;
    std::set<LeaseId> requests;
    std::unordered_map<LeaseId, Lease*> leases;  // Hashed, since every release looks here.
    std::set<LeaseId> revoked;
    GroupUses uses;
    Duration told_ttl{};
  };

  explicit Ledger(const LedgerOptions& options);
  Ledger(const Ledger&) = delete;

  Effects TakeEffects() { return std::exchange(effects_, {}); }

  // Sets the time for later calls, and acts on every deadline up to it. Time never goes back.
  void Advance(Time now);

  // Sessions.

  // Throws if the tenant is at a limit.
  SessionId OpenSession(Process process);
  // The process has spoken. Renews its leases, and brings back those that had expired. It paces its
  // heartbeats by the last TTL that it was told, so a shorter one applies only once it is `told`.
  void Heartbeat(SessionId id, bool told = true);
  void NoteUses(SessionId id, GroupUses uses) { sessions_.at(id).uses = std::move(uses); }
  // The socket has closed, but the process may live and use its slabs. Refuses its requests and
  // fences its leases. If it has none, closes the session and returns false.
  bool Disconnect(SessionId id);
  // The process has said goodbye (Cause::kReleased) or died (Cause::kHolderDied). Refuses its
  // requests, and ends its holds as unclean.
  void CloseSession(SessionId id, Cause cause);

  // Requests. Each is answered, at once or later, by one Event with Cause::kGranted, one Opened or
  // one Refusal, which bears the id returned here.

  LeaseId Request(SessionRequest request);
  LeaseId Request(OperatorRequest request);
  LeaseId Request(OpenRequest open);
  // Refuses a request of the session now, if it has not been answered.
  void Cancel(SessionId session, LeaseId request);

  // What a holder does to its leases.

  // Throws unless the session may give the daemon this lease's slab.
  const Lease& CheckDeposit(SessionId session, LeaseId id) const;
  // Returns the slab that the deposited fd stands for.
  SlabId Deposit(SessionId session, LeaseId id);
  void Register(SessionId session, LeaseId id, Registration registration,
                std::vector<std::string> communicators);
  // The registered slab drains from now on, but the hold lasts until it is released.
  void Abandon(SessionId session, LeaseId id);
  void Publish(SessionId session, LeaseId id, bool writable);
  // With `only`, no other lease is unlinked.
  void Unlink(SessionId session, PoolId pool, const std::string& name, std::optional<LeaseId> only);
  void Release(SessionId session, std::span<const SlabReturn> slabs);

  // What an operator does to any lease.

  void Renew(LeaseId id, std::optional<Duration> ttl);
  void Release(LeaseId id);
  // Returns the lease in its new state, since it may have ended.
  Lease Revoke(LeaseId id);

  // What an operator does to the rules. None of it takes anything from a holder.

  // REQUIRES: the pools are those of the constructor, but for their limits.
  void Configure(const LedgerOptions& options);
  // Nullopt removes one that this set.
  void SetQuota(PoolId pool, const std::string& tenant, std::optional<Bytes> quota);
  void SetShare(const std::string& one, const std::string& other, bool shared);
  // PoolState::kClosed also revokes every lease, and only PoolState::kOpen ends it.
  void SetState(PoolId pool, PoolState state);

  // The outcomes of CreateSlab and FreeSlab.

  void SlabCreated(PoolId pool, SlabId slab);
  void SlabFailed(PoolId pool, SlabId slab, const Failure& why);
  void SlabFreed(PoolId pool, SlabId slab);

  // Restarts.

  SavedLease Save(const Lease& lease) const;
  // Nullopt unless the request has a place in the line.
  std::optional<SavedLease> SavePlace(LeaseId request) const;
  std::vector<SavedLease> SaveLine() const;
  std::uint64_t last_lease() const { return last_lease_; }
  // Opens a session for each holder, dead or alive, and charges every lease, room or not. Each slab
  // takes its lease's number, and every TTL starts again. Returns the leases that make no sense
  // here, and are left out. REQUIRES: nothing has been asked of this ledger yet.
  std::vector<LeaseId> Restore(const Accounts& accounts);

  // Questions. Those that take a name or an id from outside throw kNotFound.

  const std::vector<Pool>& pools() const { return pools_; }
  const Pool& pool(PoolId id) const { return pools_.at(Number(id)); }
  PoolId FindPool(std::string_view name) const;
  const std::map<LeaseId, Lease>& leases() const { return leases_; }
  const Lease& FindLease(LeaseId id) const;
  const Lease& FindHeld(SessionId session, LeaseId id) const { return HeldBy(session, id); }
  // Nullopt if the lease's TTL no longer counts down.
  std::optional<Duration> TtlRemaining(const Lease& lease) const;
  const std::unordered_map<SessionId, Session>& sessions() const { return sessions_; }
  const std::map<LeaseId, Waiter>& waiters() const { return waiters_; }
  std::size_t WaitingForRoom(PoolId pool) const;
  Obstacle ObstacleOf(const Waiter& waiter) const;
  // "7.1 GiB of 8.0 GiB are held, most by job rollout (pid 4121, 6.0 GiB)".
  std::string Explain(const Waiter& waiter) const;
  const Policy& policy() const { return policy_; }
  const Tenants& tenants() const { return tenants_; }
  const Limits& limits() const { return tenants_.limits; }
  Duration lease_ttl() const { return lease_ttl_; }
  Time now() const { return now_; }

 private:
  using NameKey = std::tuple<PoolId, std::string, std::string>;  // Pool, tenant, name.

  enum class Slab { kDestroy, kMayKeep };

  // On which a request seeks its room.
  struct Terms {
    Gang gang;
    bool paid = false;  // Its tenant has just given up at least as much of the pool for it.
    Duration timeout{};
    std::string_view advice;  // Lacks only what to raise.
  };

  Pool& PoolOf(const Lease& lease) { return pools_[Number(lease.pool)]; }

  // In ledger_requests.cc: from a request for room to its answer.
  void CheckRequest(const SessionRequest& request) const;
  Lease& NewRequest(PoolId pool, Bytes size, Kind kind, std::string tenant, std::string name);
  void EndTraded(const Lease& request, std::span<const SlabReturn> trade);
  void AdmitOrEnqueue(Lease& request, const Terms& terms);
  std::optional<Failure> Shut(const Queue::Requests& requests) const;
  std::optional<Failure> Unsatisfiable(const Queue::Requests& requests) const;
  void RefuseIfUnsatisfiable(LeaseId id);
  std::string Explain(const Lease& request, Obstacle obstacle) const;
  void StartWaiting(const Lease& request, Duration timeout);
  void StopWaiting(LeaseId id);
  void MakeTopUpsGiveWay(PoolId pool);
  void TimeOut(LeaseId id);
  void Withdraw(LeaseId id, const Failure& why);
  void Refuse(const Lease& request, Failure why);
  void Schedule();
  void Grant(Pool::Ready ready);

  // In ledger_names.cc: named leases.
  std::optional<LeaseId> FindName(PoolId pool, const std::string& tenant,
                                  const std::string& name) const;
  const Lease* FindGranted(PoolId pool, const std::string& tenant, const std::string& name) const;
  void CheckNameIsFree(PoolId pool, const std::string& tenant, const std::string& name) const;
  std::string ExplainName(const Lease& request) const;
  void Link(Lease& lease);
  void DropName(Lease& lease, std::string_view why);
  void EndPublication(Lease& lease, Cause cause, std::string_view why);
  bool TryOpen(const Lease& request, OpenMode mode);
  void RefuseOpen(const Lease& request, Code code, std::string_view why);
  std::map<LeaseId, OpenMode> Openers(PoolId pool, const std::string& name) const;
  std::vector<Holder> ReadersOf(const Lease& request) const;
  void WakeOpeners(PoolId pool, const std::string& name);
  void StopOpening(LeaseId id);

  // In ledger_rules.cc.
  void ApplyRules();

  // In ledger.cc: from a grant to the end of the lease.
  static std::vector<Lease*> InOrder(const Session& session);
  SessionId AddSession(Process process);
  Lease& HeldBy(SessionId session, LeaseId id) const;
  Lease& NotDraining(LeaseId id);
  Lease& HeldByTtl(LeaseId id, std::string_view advice);
  void CheckReturns(SessionId session, std::span<const SlabReturn> slabs) const;
  void SetExpired(Session& session, bool expired, Cause cause);
  LeaseState StateOf(const Lease& lease) const;
  void UpdateState(Lease& lease, Cause cause);
  void AddHold(Lease& lease, SessionId session, std::uint32_t count = 1);
  void Index(Lease& lease, SessionId session, int sign);
  void CountAsInUse(const Lease& lease, SessionId session, int sign);
  void DropHold(Lease& lease, SessionId session, bool clean, Slab slab, Cause cause);
  void End(Lease& lease, Slab slab, Cause cause);

  Duration lease_ttl_{};
  Duration warm_for_{};
  Time now_;
  std::uint64_t last_lease_ = 0;
  std::uint64_t last_session_ = 0;
  Effects effects_;

  std::vector<Pool> pools_;
  Policy policy_;
  Tenants tenants_;
  std::unordered_map<SessionId, Session> sessions_;
  Holders holders_;
  std::map<LeaseId, Lease> requests_;  // For room, and not yet answered. Others point into this.
  Queue queue_{pools_, policy_, holders_, [this](const Lease& of) { return ReadersOf(of); }};
  Time places_kept_until_;
  std::set<LeaseId> recorded_places_;  // Requests whose place is in the record.
  std::set<LeaseId> top_ups_;          // Those that wait.
  std::map<LeaseId, Waiter> waiters_;
  std::map<LeaseId, Lease> leases_;
  std::map<NameKey, LeaseId> names_;                                      // Of requests too.
  std::map<std::tuple<PoolId, std::string, LeaseId>, OpenMode> openers_;  // Waiters, by name.
  Drains drains_;

  Deadlines<SessionId> session_deadlines_;
  Deadlines<LeaseId> lease_deadlines_;  // Of leases that their TTL holds.
  Deadlines<LeaseId> request_deadlines_;
};

}  // namespace commpool::daemon
