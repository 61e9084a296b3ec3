// The life of sessions, and of leases once they are granted.
#include "daemon/ledger/ledger.h"

#include <algorithm>
#include <utility>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

auto FindHold(Lease& lease, SessionId session) {
  return std::ranges::find(lease.holds, session, &Hold::session);
}

}  // namespace

Ledger::Ledger(const LedgerOptions& options) {
  for (const PoolSpec& spec : options.pools) {
    pools_.emplace_back(PoolId{pools_.size()}, spec, effects_);
  }
  Configure(options);
}

void Ledger::Advance(Time now) {
  now_ = now;
  for (Pool& pool : pools_) pool.Advance(now);
  while (const std::optional<SessionId> id = session_deadlines_.TakeDue(now)) {
    SetExpired(sessions_.at(*id), true, Cause::kTtlPassed);
  }
  while (const std::optional<LeaseId> id = lease_deadlines_.TakeDue(now)) {
    EndPublication(leases_.at(*id), Cause::kTtlPassed, "its time to live has passed");
  }
  if (now >= places_kept_until_) queue_.DropKeptPlaces();
  Schedule();
  // Last, and one at a time, so that no waiter times out on room that has just come free.
  while (const std::optional<LeaseId> id = request_deadlines_.TakeDue(now)) {
    TimeOut(*id);
    Schedule();
  }
}

SessionId Ledger::OpenSession(Process process) {
  if (const auto refusal = tenants_.Refusal(process.tenant, Tenants::kSession)) {
    throw Failure(*refusal);
  }
  return AddSession(std::move(process));
}

SessionId Ledger::AddSession(Process process) {
  const SessionId id{++last_session_};
  tenants_.Add(process.tenant, Tenants::kSession);
  sessions_.emplace(id, Session{std::move(process)});
  Heartbeat(id);
  return id;
}

void Ledger::Heartbeat(SessionId id, bool told) {
  Session& session = sessions_.at(id);
  if (told) session.told_ttl = lease_ttl_;
  SetExpired(session, false, Cause::kResumed);
  session_deadlines_.Set(id, now_ + std::max(lease_ttl_, session.told_ttl));
}

bool Ledger::Disconnect(SessionId id) {
  Session& session = sessions_.at(id);
  if (session.leases.empty()) {
    CloseSession(id, Cause::kDisconnected);
    return false;
  }
  while (!session.requests.empty()) {
    Withdraw(*session.requests.begin(),
             Failure(Code::kFailedPrecondition, "the connection ended before the grant"));
  }
  session_deadlines_.Clear(id);
  SetExpired(session, true, Cause::kDisconnected);
  Schedule();
  return true;
}

void Ledger::CloseSession(SessionId id, Cause cause) {
  Session& session = sessions_.at(id);
  while (!session.requests.empty()) {
    Withdraw(*session.requests.begin(),
             Failure(Code::kFailedPrecondition, "the session ended before the grant"));
  }
  for (Lease* lease : InOrder(session)) {
    FindHold(*lease, id)->count = 1;
    DropHold(*lease, id, /*clean=*/false, Slab::kDestroy, cause);
  }
  session_deadlines_.Clear(id);
  tenants_.Remove(session.process.tenant, Tenants::kSession);
  sessions_.erase(id);
  Schedule();
}

const Lease& Ledger::CheckDeposit(SessionId session, LeaseId id) const {
  const Lease& lease = HeldBy(session, id);
  if (lease.has_slab || (lease.origin != Origin::kClient && !lease.named())) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  lease.has_slab ? " already has its slab" : " takes no slab from its holder");
  }
  return lease;
}

SlabId Ledger::Deposit(SessionId session, LeaseId id) {
  Lease& lease = leases_.at(CheckDeposit(session, id).id);
  lease.has_slab = true;
  if (lease.published) {
    effects_.emplace_back(LeaseChanged{id});
    WakeOpeners(lease.pool, lease.name);
    Schedule();
  }
  return lease.slab;
}

void Ledger::Register(SessionId session, LeaseId id, Registration registration,
                      std::vector<std::string> communicators) {
  Lease& lease = HeldBy(session, id);
  if (registration != Registration::kLocal && registration != Registration::kSymmetric) {
    throw Failure(Code::kInvalidArgument, "a registration must be local or symmetric");
  }
  if (lease.kind != Kind::kGroup) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id), " is not a group's slab");
  }
  if (lease.registration == Registration::kNone) drains_.Registered(lease);
  lease.registration = registration;
  lease.communicators = std::move(communicators);
  effects_.emplace_back(LeaseChanged{id});
}

void Ledger::Abandon(SessionId session, LeaseId id) {
  Lease& lease = HeldBy(session, id);
  if (lease.registration == Registration::kNone) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  " is not registered: release it");
  }
  if (lease.state == LeaseState::kDraining) return;
  CountAsInUse(lease, session, -1);
  sessions_.at(session).revoked.erase(id);
  PoolOf(lease).Drain(lease);
  effects_.emplace_back(Event{Cause::kReleased, lease});
}

void Ledger::Release(SessionId session, std::span<const SlabReturn> slabs) {
  CheckReturns(session, slabs);
  for (const auto [id, unclean] : slabs) {
    DropHold(HeldBy(session, id), session, !unclean, Slab::kMayKeep, Cause::kReleased);
  }
  Schedule();
}

void Ledger::Renew(LeaseId id, std::optional<Duration> ttl) {
  Lease& lease = HeldByTtl(id, "Only that process's heartbeats renew it.");
  lease.ttl = ttl.value_or(lease.ttl);
  lease_deadlines_.Set(id, now_ + lease.ttl);
  effects_.emplace_back(LeaseChanged{id});
}

void Ledger::Release(LeaseId id) {
  EndPublication(
      HeldByTtl(id, "Memory is never taken from a live process: revoke the lease to ask for it."),
      Cause::kReleased, "an operator has released it");
  Schedule();
}

Lease Ledger::Revoke(LeaseId id) {
  Lease& lease = NotDraining(id);
  lease.tainted = true;
  DropName(lease, "an operator has revoked it");
  if (lease.holds.empty()) {
    Lease ended = lease;
    End(lease, Slab::kDestroy, Cause::kRevoked);
    Schedule();
    ended.state = LeaseState::kReleased;
    return ended;
  }
  if (std::exchange(lease.state, LeaseState::kRevoked) != LeaseState::kRevoked) {
    for (const Hold& hold : lease.holds) sessions_.at(hold.session).revoked.insert(id);
    effects_.emplace_back(Event{Cause::kRevoked, lease});
  }
  Schedule();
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
  std::optional<Time> deadline = lease_deadlines_.Find(lease.id);
  if (!deadline) {
    for (const Hold& hold : lease.holds) {
      deadline = std::max(deadline, session_deadlines_.Find(hold.session));
    }
  }
  return deadline ? std::optional(*deadline - now_) : std::nullopt;
}

std::vector<Lease*> Ledger::InOrder(const Session& session) {
  std::vector<Lease*> leases;
  leases.reserve(session.leases.size());
  for (const auto& [id, lease] : session.leases) leases.push_back(lease);
  std::ranges::sort(leases, {}, &Lease::id);
  return leases;
}

// Another session's lease gets the same answer as one that does not exist.
Lease& Ledger::HeldBy(SessionId session, LeaseId id) const {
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
                  " is draining. It ends when the ranks of group ", Quoted(lease.group.name),
                  " destroy their communicators, or die.");
  }
  return leases_.at(id);
}

Lease& Ledger::HeldByTtl(LeaseId id, std::string_view advice) {
  Lease& lease = NotDraining(id);
  if (!lease.held_by_ttl()) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id), " is held by pid ",
                  lease.holds.front().pid, ". ", advice);
  }
  return lease;
}

void Ledger::CheckReturns(SessionId session, std::span<const SlabReturn> slabs) const {
  std::map<LeaseId, std::uint32_t> returns;
  for (const SlabReturn& slab : slabs) {
    if (++returns[slab.lease] > FindHold(HeldBy(session, slab.lease), session)->count) {
      throw Failure(Code::kInvalidArgument, "lease ", Number(slab.lease), " is given back twice");
    }
  }
}

void Ledger::SetExpired(Session& session, bool expired, Cause cause) {
  if (std::exchange(session.expired, expired) == expired) return;
  for (Lease* lease : InOrder(session)) UpdateState(*lease, cause);
}

LeaseState Ledger::StateOf(const Lease& lease) const {
  if (lease.state == LeaseState::kRevoked || lease.state == LeaseState::kDraining)
    return lease.state;
  const auto heard = [this](const Hold& hold) { return !sessions_.at(hold.session).expired; };
  const bool active = lease.held_by_ttl() || std::ranges::any_of(lease.holds, heard);
  return active ? LeaseState::kActive : LeaseState::kExpired;
}

void Ledger::UpdateState(Lease& lease, Cause cause) {
  const LeaseState state = StateOf(lease);
  if (std::exchange(lease.state, state) != state) effects_.emplace_back(Event{cause, lease});
}

void Ledger::AddHold(Lease& lease, SessionId session, std::uint32_t count) {
  if (const auto hold = FindHold(lease, session); hold != lease.holds.end()) {
    hold->count += count;
    return;
  }
  lease.holds.push_back({{session, sessions_.at(session).process.pid}, count});
  Index(lease, session, 1);
}

// Notes everywhere but in the lease that the session has begun, or ceased, to hold it.
void Ledger::Index(Lease& lease, SessionId session_id, int sign) {
  Session& session = sessions_.at(session_id);
  if (sign > 0) {
    session.leases.emplace(lease.id, &lease);
    if (lease.state == LeaseState::kRevoked) session.revoked.insert(lease.id);
  } else {
    session.leases.erase(lease.id);
    session.revoked.erase(lease.id);
  }
  if (lease.state != LeaseState::kDraining) CountAsInUse(lease, session_id, sign);
  if (lease.named() && (!lease.holder || lease.holder->session != session_id)) {
    sign > 0 ? tenants_.Add(session.process.tenant, Tenants::kOpened)
             : tenants_.Remove(session.process.tenant, Tenants::kOpened);
  }
}

void Ledger::CountAsInUse(const Lease& lease, SessionId session, int sign) {
  const Holder holder{session, sessions_.at(session).process.pid};
  sign > 0 ? holders_.Add(lease, holder) : holders_.Remove(lease, holder);
}

// Ends one hold of a process. The lease ends with the last, unless it has to drain.
void Ledger::DropHold(Lease& lease, SessionId session, bool clean, Slab slab, Cause cause) {
  const auto hold = FindHold(lease, session);
  lease.tainted |= !clean;
  if (hold->count > 1) {
    --hold->count;
    effects_.emplace_back(LeaseChanged{lease.id});
    return;
  }
  Index(lease, session, -1);
  if (lease.linked && !lease.held_by_ttl() && lease.holder->session == session) {
    DropName(lease, Cat("its writer (pid ", hold->pid, ") ",
                        cause == Cause::kHolderDied ? "died" : "let go", " before publishing it"));
  }
  // A TTL cannot hold a slab that only this process still had.
  if (lease.holds.size() > 1 || (lease.held_by_ttl() && lease.has_slab)) {
    lease.holds.erase(hold);
    effects_.emplace_back(LeaseChanged{lease.id});
    UpdateState(lease, cause);
    return;
  }
  if (lease.registration == Registration::kNone) {
    End(lease, slab, cause);
    return;
  }
  const bool abandoned = lease.state == LeaseState::kDraining;
  const Drains::Outcome outcome = drains_.DropHold(lease, clean && !abandoned);
  if (outcome.drains && abandoned) {
    lease.holds.clear();
    effects_.emplace_back(LeaseChanged{lease.id});
  } else if (outcome.drains) {
    PoolOf(lease).Drain(lease);
    effects_.emplace_back(Event{cause, lease});
    lease.holds.clear();
  } else {
    End(lease, Slab::kDestroy, cause);
  }
  for (const LeaseId id : outcome.drained) End(leases_.at(id), Slab::kDestroy, Cause::kDrained);
}

// The event shows the holds that the lease still has, which are those of just before.
void Ledger::End(Lease& lease, Slab slab, Cause cause) {
  DropName(lease, "it was lost in a restart of the daemon");
  Pool& pool = PoolOf(lease);
  const bool keep = slab == Slab::kMayKeep && lease.origin == Origin::kDaemon && lease.has_slab &&
                    !lease.tainted && warm_for_ > Duration::zero() &&
                    policy_.StateOf(pool.spec().name) == PoolState::kOpen;
  pool.Return(lease, keep ? std::optional(now_ + warm_for_) : std::nullopt);
  tenants_.Remove(lease.tenant, Tenants::UseOf(lease));
  lease.state = LeaseState::kReleased;
  effects_.emplace_back(Event{cause, std::move(leases_.extract(lease.id).mapped())});
}

}  // namespace commpool::daemon
