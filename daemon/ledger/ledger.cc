// The life of sessions, and of leases once they are granted.
#include "daemon/ledger/ledger.h"

#include <algorithm>
#include <utility>

#include "daemon/text.h"

namespace commpool::daemon {

Ledger::Ledger(const LedgerOptions& options)
    : lease_ttl_(options.lease_ttl), warm_for_(options.warm_for) {
  for (const PoolSpec& spec : options.pools) {
    pools_.emplace_back(PoolId{pools_.size()}, spec, effects_);
  }
}

void Ledger::Advance(Time now) {
  now_ = now;
  while (const std::optional<SessionId> id = session_deadlines_.TakeDue(now)) {
    SetExpired(sessions_.at(*id), true, Cause::kTtlPassed);
  }
  while (const std::optional<LeaseId> id = lease_deadlines_.TakeDue(now)) {
    End(leases_.at(*id), Slab::kDestroy, Cause::kTtlPassed);
  }
  for (Pool& pool : pools_) pool.FreeStaleSlabs(now);
  Settle();
  // Last, and one at a time, so that no waiter times out on room that has just come free.
  while (const std::optional<LeaseId> id = wait_deadlines_.TakeDue(now)) {
    TimeOut(*id);
    Settle();
  }
}

SessionId Ledger::OpenSession(int pid, std::string tenant) {
  const SessionId id{++last_session_};
  sessions_.emplace(id, Session{pid, std::move(tenant)});
  Heard(id);
  return id;
}

void Ledger::Heard(SessionId id) {
  SetExpired(sessions_.at(id), false, Cause::kResumed);
  session_deadlines_.Set(id, now_ + lease_ttl_);
}

bool Ledger::Disconnect(SessionId id) {
  Session& session = sessions_.at(id);
  if (session.leases.empty()) {
    CloseSession(id, Cause::kDisconnected);
    return false;
  }
  RefuseAll(session);
  session_deadlines_.Clear(id);
  SetExpired(session, true, Cause::kDisconnected);
  Settle();
  return true;
}

void Ledger::CloseSession(SessionId id, Cause cause) {
  Session& session = sessions_.at(id);
  RefuseAll(session);
  for (Lease* lease : InOrder(session)) LetGo(*lease, /*clean=*/false, Slab::kDestroy, cause);
  session_deadlines_.Clear(id);
  sessions_.erase(id);
  Settle();
}

SlabId Ledger::Deposit(SessionId session, LeaseId id) {
  Lease& lease = HeldBy(session, id);
  if (lease.origin != Origin::kClient || lease.deposited) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id), " already has its slab");
  }
  lease.deposited = true;
  return lease.slab;
}

void Ledger::Register(SessionId session, LeaseId id, Registration registration,
                      std::vector<std::string> communicators) {
  Lease& lease = HeldBy(session, id);
  if (registration != Registration::kLocal && registration != Registration::kSymmetric) {
    throw Failure(Code::kInvalidArgument, "a registration must be local or symmetric");
  }
  if (lease.registration == Registration::kNone) drains_.Registered(lease);
  lease.registration = registration;
  lease.communicators = std::move(communicators);
}

void Ledger::Release(SessionId session, std::span<const SlabReturn> slabs) {
  CheckReturns(session, slabs);
  for (const auto [id, unclean] : slabs) {
    LetGo(HeldBy(session, id), !unclean, Slab::kMayKeep, Cause::kReleased);
  }
  Settle();
}

void Ledger::Renew(LeaseId id, std::optional<Duration> ttl) {
  Lease& lease = HeldByTtl(id, "Only that process's heartbeats renew it.");
  lease.ttl = ttl.value_or(lease.ttl);
  lease_deadlines_.Set(id, now_ + lease.ttl);
}

void Ledger::Release(LeaseId id) {
  End(HeldByTtl(id, "Memory is never taken from a live process: revoke the lease to ask for it."),
      Slab::kDestroy, Cause::kReleased);
  Settle();
}

Lease Ledger::Revoke(LeaseId id) {
  Lease& lease = NotDraining(id);
  if (!lease.holder) {
    Lease ended = lease;
    End(lease, Slab::kDestroy, Cause::kRevoked);
    Settle();
    ended.state = LeaseState::kReleased;
    return ended;
  }
  if (sessions_.at(lease.holder->session).revoked.insert(id).second) {
    lease.state = LeaseState::kRevoked;
    effects_.emplace_back(Event{Cause::kRevoked, lease});
  }
  return lease;
}

PoolId Ledger::FindPool(std::string_view name) const {
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    if (pools_[i].spec().name == name) return PoolId{i};
  }
  CheckLabel("the pool's name", name);
  std::string known;
  for (const Pool& pool : pools_) known += Cat(known.empty() ? "" : ", ", pool.spec().name);
  if (name.empty()) {
    throw Failure(Code::kInvalidArgument, "no pool was named: this daemon has ", known);
  }
  throw Failure(Code::kNotFound, "no pool ", Quoted(name), ": this daemon has ", known);
}

const Lease& Ledger::FindLease(LeaseId id) const {
  const auto found = leases_.find(id);
  if (found == leases_.end()) {
    throw Failure(Code::kNotFound, "no lease ", Number(id), ": it never existed, or has ended");
  }
  return found->second;
}

std::optional<Duration> Ledger::TtlRemaining(const Lease& lease) const {
  if (lease.state == LeaseState::kDraining) return std::nullopt;
  const std::optional<Time> deadline = lease.holder ? session_deadlines_.Find(lease.holder->session)
                                                    : lease_deadlines_.Find(lease.id);
  return deadline ? std::optional(*deadline - now_) : std::nullopt;
}

Ledger::RankKey Ledger::RankOf(const Lease& lease) {
  return {lease.pool, lease.group.id, lease.group.rank};
}

Ledger::NameKey Ledger::NameOf(const Lease& lease) {
  return {lease.pool, lease.tenant, lease.name};
}

std::vector<Lease*> Ledger::InOrder(const Session& session) {
  std::vector<Lease*> leases;
  leases.reserve(session.leases.size());
  for (const auto& [id, lease] : session.leases) leases.push_back(lease);
  std::ranges::sort(leases, {}, &Lease::id);
  return leases;
}

// Another session's lease gets the same answer as one that does not exist.
Lease& Ledger::HeldBy(SessionId session, LeaseId id) {
  const auto& held = sessions_.at(session).leases;
  const auto found = held.find(id);
  if (found == held.end()) {
    throw Failure(Code::kNotFound, "this session has no lease ", Number(id),
                  ": it never had, or has released it");
  }
  return *found->second;
}

Lease& Ledger::NotDraining(LeaseId id) {
  const Lease& lease = FindLease(id);
  if (lease.state == LeaseState::kDraining) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  " is draining. It ends when the other ranks of group ", Quoted(lease.group.name),
                  " let go or die.");
  }
  return leases_.at(id);
}

Lease& Ledger::HeldByTtl(LeaseId id, std::string_view advice) {
  Lease& lease = NotDraining(id);
  if (lease.holder) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id), " is held by pid ",
                  lease.holder->pid, ". ", advice);
  }
  return lease;
}

void Ledger::CheckReturns(SessionId session, std::span<const SlabReturn> slabs) {
  std::set<LeaseId> seen;
  for (const SlabReturn& slab : slabs) {
    HeldBy(session, slab.lease);
    if (!seen.insert(slab.lease).second) {
      throw Failure(Code::kInvalidArgument, "lease ", Number(slab.lease), " is given back twice");
    }
  }
}

void Ledger::SetExpired(Session& session, bool expired, Cause cause) {
  if (std::exchange(session.expired, expired) == expired) return;
  for (Lease* lease : InOrder(session)) {
    if (lease->state == LeaseState::kRevoked) continue;
    lease->state = expired ? LeaseState::kExpired : LeaseState::kActive;
    effects_.emplace_back(Event{cause, *lease});
  }
}

// Ends a process's hold. The lease ends with it, unless it has to drain.
void Ledger::LetGo(Lease& lease, bool clean, Slab slab, Cause cause) {
  Session& session = sessions_.at(lease.holder->session);
  session.leases.erase(lease.id);
  session.revoked.erase(lease.id);
  if (--session.slabs_by_rank.at(RankOf(lease)) == 0) session.slabs_by_rank.erase(RankOf(lease));

  if (lease.registration == Registration::kNone) {
    const bool reusable =
        clean && lease.origin == Origin::kDaemon && lease.state != LeaseState::kRevoked;
    End(lease, reusable ? slab : Slab::kDestroy, cause);
    return;
  }
  const Drains::Outcome outcome = drains_.LetGo(lease, clean);
  if (outcome.drains) {
    PoolOf(lease).Drain(lease);
    effects_.emplace_back(Event{cause, lease});
  } else {
    End(lease, Slab::kDestroy, cause);
  }
  for (const LeaseId id : outcome.drained) End(leases_.at(id), Slab::kDestroy, Cause::kDrained);
}

void Ledger::End(Lease& lease, Slab slab, Cause cause) {
  const bool keep = slab == Slab::kMayKeep && warm_for_ > Duration::zero();
  PoolOf(lease).Return(lease, keep ? std::optional(now_ + warm_for_) : std::nullopt);
  lease_deadlines_.Clear(lease.id);
  if (!lease.name.empty()) names_.erase(NameOf(lease));
  lease.state = LeaseState::kReleased;
  effects_.emplace_back(Event{cause, std::move(leases_.extract(lease.id).mapped())});
}

}  // namespace commpool::daemon
