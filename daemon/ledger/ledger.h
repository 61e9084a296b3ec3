// The accounts of a node: who holds every byte of every pool.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/accounts.h"
#include "daemon/ledger/room_requests.h"

namespace commpool::daemon {

struct LedgerOptions {
  std::vector<PoolSpec> pools;
  Duration lease_ttl;
  Duration warm_for;  // Zero keeps no slab warm.
  Limits limits;
  Rules rules;  // Quotas and shares.
};

// Takes events and answers with effects. It does no I/O and reads no clock.
//
// A call either throws Failure and changes nothing, or succeeds and may add to the effects. After
// each, the caller takes them and carries them out in order. A call takes O(log n) for each lease
// that it changes, and one that frees room also costs a walk along the queue. Every SessionId must
// be that of a session that is open. Not thread-safe.
class Ledger {
 public:
  static constexpr auto kSlabWorkLimit = WaitList::kSlabWorkLimit;
  static constexpr auto kPlacesKeptFor = RoomRequests::kPlacesKeptFor;
  static constexpr auto kMaxOpens = NameTable::kMaxOpens;
  using Session = SessionTable::Session;

  explicit Ledger(const LedgerOptions& options);
  Ledger(const Ledger&) = delete;

  // First grants whatever the last call has made room for.
  Effects TakeEffects() {
    requests_.Schedule();
    return std::exchange(context_.effects, {});
  }

  // Sets the time for later calls, and acts on every deadline up to it. Time never goes back.
  void Advance(Time now);
  // The present, on the clock of Process::start_time.
  void SetUptime(std::uint64_t uptime) { context_.uptime = uptime; }

  // What a GPU's driver says. REQUIRES: no lease has changed since the reading began.
  void NoteCard(PoolId pool, const CardReading& reading);

  // Sessions.

  // Throws if the tenant is at a limit.
  SessionId OpenSession(Process process);
  // The process has spoken. Renews its leases, and brings back those that had expired. It paces its
  // heartbeats by the last TTL that it was told, so a shorter one applies only once it is `told`.
  void Heartbeat(SessionId id, bool told = true) { sessions_.Heartbeat(id, told); }
  void NoteUses(SessionId id, GroupUses groups, std::vector<RegionUse> regions) {
    sessions_.NoteUses(id, std::move(groups), std::move(regions));
  }
  // The session maps no slab but those that it holds.
  void NoteKeepsNothing(SessionId session);
  // The socket has closed, but the process may live and use its slabs. Refuses its requests and
  // fences its leases. If it has none, closes the session and returns false.
  bool Disconnect(SessionId id);
  // The process has said goodbye (Cause::kReleased), exited or died. Refuses its
  // requests, and ends its holds as unclean.
  void CloseSession(SessionId id, Cause cause);

  // Requests. Each is answered, at once or later, by one Event with Cause::kGranted, one Opened,
  // one Done or one Refusal, which bears the id returned here.

  LeaseId Request(SessionRequest request) { return requests_.Add(std::move(request)); }
  LeaseId Request(OperatorRequest request) { return requests_.Add(std::move(request)); }
  LeaseId Request(const ResizeRequest& request) { return requests_.Add(request); }
  LeaseId Request(OpenRequest open);
  // Refuses a request of the session now, if it has not been answered.
  void Cancel(SessionId session, LeaseId request);

  // What a holder does to its leases.

  // Throws unless the session may give the daemon this lease's slab.
  const Lease& CheckDeposit(SessionId session, LeaseId id) const {
    return leases_.CheckDeposit(session, id);
  }
  // Returns the slab that the deposited fd stands for.
  SlabId Deposit(SessionId session, LeaseId id) { return leases_.Deposit(session, id); }
  void Register(SessionId session, LeaseId id, Registration registration,
                std::vector<std::string> communicators) {
    leases_.Register(session, id, registration, std::move(communicators));
  }
  // The registered slab drains from now on, but the hold lasts until it is released.
  void Abandon(SessionId session, LeaseId id) { leases_.Abandon(session, id); }
  // Nobody may write to a version.
  void Publish(SessionId session, LeaseId id, bool writable) {
    leases_.Publish(session, id, writable);
  }
  // Gives the session a hold, for writing, on another's draft of a version.
  const Lease& Join(SessionId session, PoolId pool, const std::string& name, LeaseId draft,
                    const std::string& space = {}) {
    return leases_.Join(session, sessions_.NameOf(session, pool, name, space), draft);
  }
  std::optional<std::string> DescribeRival(const Lease& draft) const {
    return names_.DescribeRival(draft);
  }
  // With `only`, no other lease is unlinked.
  void Unlink(SessionId session, PoolId pool, const std::string& name, std::optional<LeaseId> only,
              const std::string& space = {}) {
    leases_.Unlink(sessions_.NameOf(session, pool, name, space), only);
  }
  void Release(SessionId session, std::span<const SlabReturn> slabs) {
    leases_.Release(session, slabs);
  }
  // The session no longer maps these slabs of parked chunks or versions.
  void Unmap(SessionId session, std::span<const SlabId> slabs);

  // What an operator does to any lease.

  void Renew(LeaseId id, std::optional<Duration> ttl) { leases_.Renew(id, ttl); }
  void Release(LeaseId id) { leases_.Release(id); }
  // Returns the lease in its new state, since it may have ended.
  Lease Revoke(LeaseId id) { return leases_.Revoke(id); }

  // What an operator does to the rules. None of it takes anything from a holder.

  // REQUIRES: the pools are those of the constructor, but for their limits.
  void Configure(const LedgerOptions& options);
  // Nullopt removes one that this set.
  void SetQuota(PoolId pool, const std::string& tenant, std::optional<Bytes> quota);
  void SetShare(const std::string& one, const std::string& other, bool shared);
  // PoolState::kClosed also revokes every lease, and only PoolState::kOpen ends it.
  void SetState(PoolId pool, PoolState state);

  // The outcomes of CreateSlab and FreeSlab.

  void SlabCreated(PoolId pool, SlabId slab) { context_.pool(pool).SlabCreated(slab); }
  void SlabFailed(PoolId pool, SlabId slab, const Failure& why) {
    requests_.SlabFailed(pool, slab, why);
  }
  void SlabFreed(PoolId pool, SlabId slab) { context_.pool(pool).SlabFreed(slab); }

  // Restarts.

  SavedLease Save(const Lease& lease) const;
  // Nullopt unless the request has a place in the line.
  std::optional<SavedLease> SavePlace(LeaseId request) const;
  std::vector<SavedLease> SaveLine() const;
  std::uint64_t last_lease() const { return context_.last_lease; }
  // Opens a session for each holder, dead or alive, and charges every lease, room or not. Each slab
  // takes its lease's number, and every TTL starts again. Returns the leases that make no sense
  // here, and are left out. REQUIRES: nothing has been asked of this ledger yet.
  std::vector<LeaseId> Restore(const Accounts& accounts);

  // Questions. Those that take a name or an id from outside throw kNotFound.

  const std::vector<Pool>& pools() const { return context_.pools; }
  const Pool& pool(PoolId id) const { return context_.pool(id); }
  PoolId FindPool(std::string_view name) const;
  const std::map<LeaseId, Lease>& leases() const { return leases_.all(); }
  const Lease& FindLease(LeaseId id) const { return leases_.Find(id); }
  const Lease& FindHeld(SessionId session, LeaseId id) const {
    return sessions_.HeldBy(session, id);
  }
  // Nullopt if the lease's TTL no longer counts down.
  std::optional<Duration> TtlRemaining(const Lease& lease) const {
    return leases_.TtlRemaining(lease);
  }
  const std::unordered_map<SessionId, Session>& sessions() const { return sessions_.all(); }
  const std::map<LeaseId, Waiter>& waiters() const { return waiters_.all(); }
  std::size_t WaitingForRoom(PoolId pool) const;
  // These are as Demand in session.proto.
  const Asks& asks() const { return requests_.asks(); }
  bool IsWanted(SessionId session, PoolId pool) const;
  Bytes Returning(SessionId session, PoolId pool, Bytes leaving) const;
  Obstacle ObstacleOf(const Waiter& waiter) const;
  // Whether the request waits for other ranks of its gang to ask.
  bool IsGathering(LeaseId request) const {
    return requests_.queue().Contains(request) && requests_.queue().Missing(request) > 0;
  }
  // "7.1 GiB of 8.0 GiB are held, most by job rollout (pid 4121, 6.0 GiB)".
  std::string Explain(const Waiter& waiter) const;
  const Policy& policy() const { return context_.policy; }
  const Tenants& tenants() const { return context_.tenants; }
  const Limits& limits() const { return context_.tenants.limits; }
  Duration lease_ttl() const { return context_.lease_ttl; }
  Time now() const { return context_.now; }

 private:
  void Withdraw(LeaseId id, const Failure& why);
  void WithdrawAll(SessionId session, const char* why);
  std::optional<LeaseId> FindLate();
  void TimeOut(LeaseId id);
  void ApplyRules();

  // Each uses only those above it.
  Context context_;
  SessionTable sessions_{context_};
  WaitList waiters_{context_};
  NameTable names_{context_, sessions_, waiters_};
  LeaseTable leases_{context_, sessions_, names_};
  RoomRequests requests_{context_, sessions_, waiters_, names_, leases_};
};

}  // namespace commpool::daemon
