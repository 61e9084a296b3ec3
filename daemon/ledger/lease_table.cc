#include "daemon/ledger/lease_table.h"

#include <algorithm>
#include <utility>

#include "common/check.h"
#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

auto FindHold(Lease& lease, SessionId session) {
  return std::ranges::find(lease.holds, session, &Hold::session);
}

}  // namespace

const Lease& LeaseTable::Find(LeaseId id) const {
  const auto found = leases_.find(id);
  if (found == leases_.end()) {
    throw Failure(Code::kNotFound, "no lease ", Number(id), ": it never existed, or has ended");
  }
  return found->second;
}

std::optional<Duration> LeaseTable::TtlRemaining(const Lease& lease) const {
  if (lease.published() && lease.has_live_writer()) return lease.ttl;
  std::optional<Time> deadline = deadlines_.Find(lease.id);
  if (!deadline) {
    for (const Hold& hold : lease.holds) {
      deadline = std::max(deadline, sessions_.DeadlineOf(hold.session));
    }
  }
  return deadline ? std::optional(*deadline - context_.now) : std::nullopt;
}

void LeaseTable::Grant(Lease&& wanted, SlabId slab) {
  const LeaseId id = wanted.id;
  Lease& lease = leases_.emplace_hint(leases_.end(), id, std::move(wanted))->second;
  context_.PoolOf(lease).NoteMoved(lease);
  if (lease.linked()) names_.Repoint(lease);
  lease.slab = slab;
  lease.since = context_.now;
  lease.has_slab = lease.origin == Origin::kDaemon;
  if (lease.holder) {
    sessions_.RemoveRequest(lease.holder, id);
    sessions_.AddHold(lease, lease.holder->session);
  } else {
    lease.naming = Naming::kPublished;
    deadlines_.Set(lease.id, context_.now + lease.ttl);
  }
  lease.state = sessions_.StateOf(lease);
  context_.effects.emplace_back(Event{Cause::kGranted, lease});
  if (lease.published()) names_.WakeOpeners(lease.full_name());
}

// For a request that is ready, and is to be no lease.
void LeaseTable::Forget(const Lease& wanted) {
  sessions_.RemoveRequest(wanted.holder, wanted.id);
  context_.tenants.Remove(wanted.tenant, Tenants::UseOf(wanted));
  context_.PoolOf(wanted).Return(wanted, std::nullopt);
}

void LeaseTable::AnswerWithNothing(const Lease& wanted) {
  Forget(wanted);
  context_.effects.emplace_back(Done{wanted.id});
}

void LeaseTable::Merge(const RoomRequest& request) {
  const Lease& more = request.lease;
  Forget(more);
  const auto found = leases_.find(request.into);
  if (found == leases_.end()) {
    context_.effects.emplace_back(
        Refusal{more.id, Failure(Code::kNotFound, "the claim was released before it could grow")});
    return;
  }
  Lease& claim = found->second;
  context_.PoolOf(claim).Change(claim, [&] {
    claim.size += more.size;
    claim.leaving = 0;
    claim.lazy = false;
  });
  context_.effects.emplace_back(Event{Cause::kGrown, claim});
  context_.effects.emplace_back(Done{more.id});
}

void LeaseTable::Shrink(Lease& claim, Bytes size, Bytes leaving, bool lazy) {
  COMMPOOL_CHECK(size <= claim.size);
  const bool smaller = size < claim.size;
  context_.PoolOf(claim).Change(claim, [&] {
    claim.size = size;
    claim.leaving = std::min(leaving, size);
    claim.lazy = lazy;
  });
  if (smaller) context_.effects.emplace_back(Event{Cause::kShrunk, claim});
}

void LeaseTable::Keep(const RoomRequest& promise) {
  Pool& pool = context_.PoolOf(promise.lease);
  for (const auto& [id, lazy] : std::map(pool.lazy())) {
    if (!promise.Keeps(*lazy)) continue;
    Lease& claim = leases_.at(id);
    const SessionId session = claim.holds.front().session;
    sessions_.ForgetHold(claim, session);
    claim.holds.clear();
    pool.Change(claim, [&] {
      claim.lazy = false;
      claim.place = promise.lease.place;
      claim.skipped = promise.lease.skipped;
    });
    sessions_.AddHold(claim, session);
  }
}

void LeaseTable::Break(LeaseId id) {
  Lease& promise = leases_.at(id);
  promise.broken = true;
  Shrink(promise, 0, 0, /*lazy=*/false);
}

void LeaseTable::DropHold(Lease& lease, SessionId session, bool clean, Slab slab, Cause cause) {
  const auto hold = FindHold(lease, session);
  lease.tainted |= !clean;
  if (hold->count > 1) {
    --hold->count;
    context_.effects.emplace_back(LeaseChanged{lease.id});
    return;
  }
  sessions_.ForgetHold(lease, session);
  if (lease.naming != Naming::kNone && !lease.held_by_ttl() && lease.IsWriters(*hold)) {
    DropName(lease, Cat("its writer (pid ", hold->pid, ") ",
                        cause == Cause::kHolderDied ? "died" : "let go", " before publishing it"));
  }
  if (lease.version && lease.published() && lease.IsWriters(*hold)) {
    lease.version->writer_seen = std::max(lease.version->writer_seen, sessions_.LastSeen(session));
    deadlines_.Set(lease.id, context_.now + lease.ttl);
  }
  // A TTL cannot hold a slab that only this process still had.
  if (lease.holds.size() > 1 || (lease.held_by_ttl() && lease.has_slab)) {
    lease.holds.erase(hold);
    context_.effects.emplace_back(LeaseChanged{lease.id});
    sessions_.UpdateState(lease, cause);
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
    context_.effects.emplace_back(LeaseChanged{lease.id});
  } else if (outcome.drains) {
    context_.PoolOf(lease).Drain(lease);
    context_.effects.emplace_back(Event{cause, lease});
    lease.holds.clear();
  } else {
    End(lease, Slab::kDestroy, cause);
  }
  for (const LeaseId id : outcome.drained) End(leases_.at(id), Slab::kDestroy, Cause::kDrained);
}

void LeaseTable::DropHolds(SessionId session, Cause cause) {
  for (Lease* lease : sessions_.LeasesOf(session)) {
    FindHold(*lease, session)->count = 1;
    DropHold(*lease, session, /*clean=*/false, Slab::kDestroy, cause);
  }
}

void LeaseTable::EndExpired() {
  while (const std::optional<LeaseId> id = deadlines_.TakeDue(context_.now)) {
    if (leases_.at(*id).has_live_writer()) continue;  // Its TTL starts again at the writer's end.
    Unpublish(leases_.at(*id), Cause::kTtlPassed, "its time to live has passed");
  }
}

const Lease& LeaseTable::CheckDeposit(SessionId session, LeaseId id) const {
  const Lease& lease = sessions_.HeldBy(session, id);
  if (lease.has_slab || (lease.origin != Origin::kClient && !lease.named())) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  lease.has_slab ? " already has its slab" : " takes no slab from its holder");
  }
  return lease;
}

SlabId LeaseTable::Deposit(SessionId session, LeaseId id) {
  Lease& lease = leases_.at(CheckDeposit(session, id).id);
  lease.has_slab = true;
  if (lease.published()) {
    context_.effects.emplace_back(LeaseChanged{id});
    names_.WakeOpeners(lease.full_name());
  }
  return lease.slab;
}

void LeaseTable::Register(SessionId session, LeaseId id, Registration registration,
                          std::vector<std::string> communicators) {
  Lease& lease = sessions_.HeldBy(session, id);
  if (registration != Registration::kLocal && registration != Registration::kSymmetric) {
    throw Failure(Code::kInvalidArgument, "a registration must be local or symmetric");
  }
  if (lease.kind != Kind::kGroup) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id), " is not a group's slab");
  }
  if (lease.registration == Registration::kNone) drains_.Registered(lease);
  lease.registration = registration;
  lease.communicators = std::move(communicators);
  context_.effects.emplace_back(LeaseChanged{id});
}

void LeaseTable::Abandon(SessionId session, LeaseId id) {
  Lease& lease = sessions_.HeldBy(session, id);
  if (lease.registration == Registration::kNone) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  " is not registered: release it");
  }
  if (lease.state == LeaseState::kDraining) return;
  sessions_.NoteDraining(lease, session);
  context_.PoolOf(lease).Drain(lease);
  context_.effects.emplace_back(Event{Cause::kReleased, lease});
}

void LeaseTable::Publish(SessionId session, LeaseId id, bool writable) {
  Lease& lease = sessions_.HeldBy(session, id);
  if (!lease.named() || !lease.holder || lease.holder->session != session) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  " is not a buffer that this session created");
  }
  if (lease.draft()) TakeName(lease);
  if (!lease.linked()) {
    throw Failure(Code::kFailedPrecondition, "cannot publish ", Quoted(lease.name),
                  ": it has been unlinked or revoked, or its time to live has passed");
  }
  if (std::exchange(lease.naming, Naming::kPublished) == Naming::kPublished) return;
  lease.writable = writable && !lease.version;
  if (lease.version) lease.version->writer_seen = context_.uptime;
  if (lease.held_by_ttl()) deadlines_.Set(id, context_.now + lease.ttl);
  context_.effects.emplace_back(LeaseChanged{id});
  sessions_.UpdateState(lease, Cause::kResumed);
  names_.WakeOpeners(lease.full_name());
}

void LeaseTable::TakeName(Lease& draft) {
  names_.CheckIsFree(draft.full_name(), draft.kind, draft.group.job);
  Lease* older = names_.FindGranted(draft.full_name());
  if (older == nullptr) return names_.Link(draft, Naming::kLinked);
  // In one step. If the name were free for a moment, its readers could get another tenant's lease.
  older->naming = Naming::kNone;
  draft.naming = Naming::kLinked;
  names_.Repoint(draft);
  EndPublication(*older, Cause::kReleased, "a later version has been published");
}

const Lease& LeaseTable::Join(SessionId session, const Name& name, LeaseId draft) {
  const auto found = leases_.find(draft);
  if (found == leases_.end() || !found->second.version || !found->second.draft() ||
      !found->second.has_slab || found->second.full_name() != name) {
    throw Failure(Code::kNotFound, "cannot write to ", Quoted(name), " on ",
                  context_.pool(name.pool).spec().name, ": tenant ", Printable(name.tenant),
                  " has no draft ", Number(draft), " of it. Its first writer has published it, ",
                  "released it or died, or the daemon has restarted.");
  }
  Lease& lease = found->second;
  if (FindHold(lease, session) != lease.holds.end()) {
    throw Failure(Code::kFailedPrecondition, "this session already holds draft ", Number(draft));
  }
  if (const auto refusal = context_.tenants.Refusal(name.tenant, Tenants::kOpened)) {
    throw Failure(*refusal);
  }
  sessions_.AddHold(lease, session);
  context_.PoolOf(lease).NoteWriter(lease, lease.holds.back());
  context_.effects.emplace_back(LeaseChanged{draft});
  sessions_.UpdateState(lease, Cause::kResumed);
  return lease;
}

void LeaseTable::Unlink(const Name& name, std::optional<LeaseId> only) {
  const Lease* lease = names_.FindGranted(name);
  if (lease == nullptr || lease->id != only.value_or(lease->id)) {
    throw Failure(Code::kNotFound, "cannot unlink ", Quoted(name), " on ",
                  context_.pool(name.pool).spec().name, ": there is no buffer of that name");
  }
  Unpublish(leases_.at(lease->id), Cause::kReleased, "it has been unlinked");
}

void LeaseTable::Release(SessionId session, std::span<const SlabReturn> slabs) {
  sessions_.CheckReturns(session, slabs);
  for (const auto [id, unclean] : slabs) {
    DropHold(sessions_.HeldBy(session, id), session, !unclean, Slab::kMayKeep, Cause::kReleased);
  }
}

void LeaseTable::Renew(LeaseId id, std::optional<Duration> ttl) {
  Lease& lease = HeldByTtl(id, "Only that process's heartbeats renew it.");
  lease.ttl = ttl.value_or(lease.ttl);
  deadlines_.Set(id, context_.now + lease.ttl);
  context_.effects.emplace_back(LeaseChanged{id});
}

void LeaseTable::Release(LeaseId id) {
  Unpublish(
      HeldByTtl(id, "Memory is never taken from a live process: revoke the lease to ask for it."),
      Cause::kReleased, "an operator has released it");
}

Lease LeaseTable::Revoke(LeaseId id) {
  Lease& lease = NotDraining(id);
  lease.tainted = true;
  DropName(lease, "an operator has revoked it");
  if (lease.holds.empty()) {
    Lease ended = lease;
    End(lease, Slab::kDestroy, Cause::kRevoked);
    ended.state = LeaseState::kReleased;
    return ended;
  }
  if (std::exchange(lease.state, LeaseState::kRevoked) != LeaseState::kRevoked) {
    sessions_.NoteRevoked(lease);
    context_.effects.emplace_back(Event{Cause::kRevoked, lease});
  }
  return lease;
}

void LeaseTable::Restore(Lease saved,
                         const std::vector<std::pair<SessionId, std::uint32_t>>& holds) {
  const LeaseId id = saved.id;
  Lease& lease = leases_[id] = std::move(saved);
  lease.slab = SlabId{Number(id)};
  lease.holds.clear();
  lease.tainted = true;
  // The door of a hand-off did not survive. If its writer still wants readers it publishes it
  // again, and if not, the name must be free for the next.
  if (lease.kind == Kind::kHandoff && lease.linked()) lease.naming = Naming::kDraft;
  if (lease.linked()) names_.Link(lease, lease.naming);
  if (lease.state != LeaseState::kRevoked) lease.state = LeaseState::kActive;
  for (const auto& [session, count] : holds) sessions_.AddHold(lease, session, count);
  context_.PoolOf(lease).Restore(lease);
  context_.tenants.Add(lease.tenant, Tenants::UseOf(lease));
  if (lease.registration != Registration::kNone) drains_.Registered(lease);
  if (lease.held_by_ttl()) deadlines_.Set(id, context_.now + lease.ttl);
}

void LeaseTable::EndLost() {
  for (auto next = leases_.begin(); next != leases_.end();) {
    Lease& lease = (next++)->second;
    const bool kept = !lease.holds.empty() || (lease.held_by_ttl() && lease.has_slab);
    if (!kept) End(lease, Slab::kDestroy, Cause::kLost);
  }
}

Lease& LeaseTable::NotDraining(LeaseId id) {
  const Lease& lease = Find(id);
  if (lease.state == LeaseState::kDraining) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id),
                  " is draining. It ends when the ranks of group ", Quoted(lease.group.name),
                  " destroy their communicators, or die.");
  }
  return leases_.at(id);
}

Lease& LeaseTable::HeldByTtl(LeaseId id, std::string_view advice) {
  Lease& lease = NotDraining(id);
  if (!lease.held_by_ttl()) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(id), " is held by pid ",
                  lease.holds.front().pid, ".")
        .WithAdvice(advice);
  }
  return lease;
}

void LeaseTable::DropName(Lease& lease, std::string_view why) {
  deadlines_.Clear(lease.id);
  names_.Drop(lease, why);
}

void LeaseTable::Unpublish(Lease& lease, Cause cause, std::string_view why) {
  if (lease.version) {
    lease.tainted = true;
    context_.PoolOf(lease).FreeWarmSlabsFor(lease);
  }
  EndPublication(lease, cause, why);
}

void LeaseTable::EndPublication(Lease& lease, Cause cause, std::string_view why) {
  DropName(lease, why);
  if (lease.holds.empty()) return End(lease, Slab::kMayKeep, cause);
  context_.effects.emplace_back(LeaseChanged{lease.id});
  sessions_.UpdateState(lease, cause);
}

// The event shows the holds that the lease still has, which are those of just before.
void LeaseTable::End(Lease& lease, Slab slab, Cause cause) {
  DropName(lease, "it was lost in a restart of the daemon");
  Pool& pool = context_.PoolOf(lease);
  const bool keep = slab == Slab::kMayKeep && lease.origin == Origin::kDaemon && lease.has_slab &&
                    !lease.tainted && context_.warm_for > Duration::zero() &&
                    context_.policy.StateOf(pool.spec().name) == PoolState::kOpen;
  // The next version is due before this one would have expired.
  const Duration warm_for = lease.version ? lease.ttl : context_.warm_for;
  if (lease.departs) departed_.push_back(lease.parked_from);
  pool.Return(lease, keep ? std::optional(context_.now + warm_for) : std::nullopt);
  context_.tenants.Remove(lease.tenant, Tenants::UseOf(lease));
  lease.state = LeaseState::kReleased;
  context_.effects.emplace_back(Event{cause, std::move(leases_.extract(lease.id).mapped())});
}

}  // namespace commpool::daemon
