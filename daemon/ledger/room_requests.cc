#include "daemon/ledger/room_requests.h"

#include <algorithm>
#include <utility>

#include "common/check.h"
#include "daemon/base/text.h"
#include "daemon/ledger/explain.h"

namespace commpool::daemon {

const RoomRequest* RoomRequests::Find(LeaseId id) const {
  const auto found = requests_.find(id);
  return found == requests_.end() ? nullptr : &found->second;
}

LeaseId RoomRequests::Add(SessionRequest asked, LeaseId into) {
  if (asked.kind == Kind::kParked) {
    if (!context_.pool(asked.parked_from).spec().is_gpu || asked.size < kLeastChunk) {
      throw Failure(Code::kInvalidArgument, "only a GPU's chunk of at least ",
                    FormatBytes(kLeastChunk), " can be parked");
    }
    const std::string& tenant = sessions_.at(asked.session).process.tenant;
    const WarmSlabs& warm = context_.pool(asked.pool).warm();
    if (asked.only_idle && !warm.HasParked(asked.parked_from, tenant, asked.size))
      return AnswerAtOnce();
  }
  Check(asked);
  Lease* const source = SourceOf(asked);
  RoomRequest& request = NewRequest(
      sessions_.NameOf(asked.session, asked.pool, std::move(asked.name), std::move(asked.space)),
      asked.size, asked.kind);
  Lease& lease = request.lease;
  const LeaseId id = lease.id;
  lease.holder = sessions_.HolderOf(asked.session);
  lease.group = std::move(asked.group);
  lease.origin = lease.is_room() ? Origin::kNone : asked.origin;
  lease.ttl = lease.traits().own_ttl ? asked.ttl : context_.lease_ttl;
  lease.version = asked.version;
  lease.parked_from = asked.parked_from;
  request.priority = asked.priority;
  request.for_slab = asked.for_slab;
  request.parked = asked.parked;
  request.into = into;
  request.until = context_.now + asked.timeout;
  request.idle_until = context_.now + std::min<Duration>(asked.idle_wait, kGrace);
  request.patient = asked.timeout > Duration::zero();
  request.gradual =
      lease.is_promise() && (request.patient || !context_.PoolOf(lease).lazy().empty());
  request.departure = asked.departure;
  request.lazy_regions = std::move(asked.lazy_regions);
  request.whole = asked.whole;
  lease.sole = asked.sole;
  if (asked.departure) {
    lease.departs = true;
    lease.parked_from = asked.departure->gpu;
  }
  // Leaving a GPU is a part of finishing there.
  const auto holds = [&](PoolId pool) {
    return sessions_.holders().ProcessHolds(*lease.holder, pool);
  };
  request.from_holder = holds(lease.pool) || (lease.departs && holds(lease.parked_from)) ||
                        (lease.kind == Kind::kParked && holds(lease.parked_from)) ||
                        (lease.departs && lease.size == 0);
  if (const auto rank = sessions_.holders().PlaceOfRank(lease)) {
    request.grows = true;
    lease.place = rank->place;
    lease.skipped = rank->skipped;
  }
  sessions_.AddRequest(lease.holder, id);

  Terms terms{.gang = asked.gang, .timeout = asked.timeout, .advice = "Pass timeout= to wait, or"};
  const UsageTotals& totals = context_.PoolOf(lease).totals();
  const Bytes before = totals.Of(lease.tenant);
  if (source != nullptr) Draw(request, *source);
  EndTraded(lease, asked.trade);
  terms.paid = totals.Of(lease.tenant) + lease.size <= before;
  // A rank that holds memory grows at once or fails: two that waited for each other would deadlock.
  // A top-up may wait, because it can be told to give way.
  if (sessions_.holders().PlaceOfRank(lease) &&
      (request.for_slab == 0 || terms.timeout == Duration::zero())) {
    terms.timeout = Duration::zero();
    terms.advice =
        "A group that holds memory cannot wait for more: reserve it all at the start, or";
  }
  AdmitOrEnqueue(request, terms);
  return id;
}

LeaseId RoomRequests::Add(const ResizeRequest& resize) {
  Lease& claim = sessions_.HeldBy(resize.session, resize.lease);
  if (!claim.traits().resizable) {
    throw Failure(Code::kInvalidArgument, "lease ", Number(claim.id), " is not a claim");
  }
  CheckSize(resize.size);
  const PoolSpec& pool = context_.PoolOf(claim).spec();
  const Bytes size = RoundUp(resize.size, pool.granularity);
  if (size <= claim.size) {
    const Bytes leaving = resize.leaving ? size - std::min(size, resize.staying) : 0;
    leases_.Shrink(claim, size, leaving, resize.lazy && claim.kind == Kind::kRegion);
    return AnswerAtOnce();
  }
  if (resize.leaving)
    throw Failure(Code::kInvalidArgument, "a claim that is being released cannot grow");
  if (size > pool.limit) {
    throw Failure(Code::kOutOfMemory, "cannot grow to ", FormatBytes(size), " on ", pool.name,
                  ": that is more than the pool's limit of ", FormatBytes(pool.limit), ".")
        .WithAdvice("Ask for less, or raise the limit.");
  }
  return Add({.session = resize.session,
              .pool = claim.pool,
              .size = size - claim.size,
              .group = claim.group,
              .timeout = resize.timeout,
              .kind = claim.kind,
              .claim = resize.claim,
              .claim_token = resize.claim_token},
             claim.id);
}

LeaseId RoomRequests::Add(OperatorRequest asked) {
  CheckSize(asked.size);
  const Name name{asked.pool, std::move(asked.tenant), std::move(asked.name),
                  std::move(asked.space)};
  names_.CheckIsFree(name, Kind::kManual, "");
  RoomRequest& request = NewRequest(name, asked.size, Kind::kManual);
  const LeaseId id = request.lease.id;
  request.lease.ttl = asked.ttl;
  request.lease.tainted = true;  // An operator can give it to any tenant.
  AdmitOrEnqueue(request, {.advice = "Release or revoke a lease, or"});
  return id;
}

void RoomRequests::Check(const SessionRequest& asked) const {
  // A rank with nothing to ask for must still come, or its gang would never be whole.
  if (asked.size != 0 || asked.gang.size <= 1) CheckSize(asked.size);
  if ((asked.departure || !asked.lazy_regions.empty() || asked.whole || asked.sole) &&
      (asked.kind != Kind::kPromise || asked.claim || asked.for_slab != 0)) {
    throw Failure(Code::kInvalidArgument, "only a new promise can be for a turn or a departure");
  }
  if (asked.departure && (!context_.pool(asked.departure->gpu).spec().is_gpu ||
                          context_.pool(asked.pool).spec().is_gpu)) {
    throw Failure(Code::kInvalidArgument, "a departure is from a GPU to the host");
  }
  if (asked.for_slab != 0) CheckSize(asked.for_slab);
  if (asked.origin == Origin::kClient && !context_.pool(asked.pool).spec().is_gpu) {
    throw Failure(Code::kInvalidArgument, "only a GPU slab can be created by the client");
  }
  if (asked.gang.size > std::max(asked.group.size, 1U)) {
    throw Failure(Code::kInvalidArgument, "the request says that ", asked.gang.size,
                  " ranks ask together, but its group has fewer");
  }
  const Duration longest = context_.tenants.limits.ttl;
  if (TraitsOf(asked.kind).own_ttl && (asked.ttl <= Duration() || asked.ttl > longest)) {
    throw Failure(Code::kInvalidArgument, "a buffer's time to live must be above zero and at most ",
                  FormatDuration(longest), ", which is the daemon's limits.ttl");
  }
  names_.CheckIsFree(sessions_.NameOf(asked.session, asked.pool, asked.name, asked.space),
                     asked.kind, asked.group.job);
  sessions_.CheckReturns(asked.session, asked.trade);
}

// The claim or promise that is to pay for the request, or null. Throws if it may not.
Lease* RoomRequests::SourceOf(const SessionRequest& asked) const {
  if (!asked.claim) return nullptr;
  SessionId holder = asked.session;
  const auto found = leases_.all().find(*asked.claim);
  if (found != leases_.all().end() && !found->second.holds.empty()) {
    const SessionId other = found->second.holds.front().session;
    const Process& lender = sessions_.at(other).process;
    if (lender.token == asked.claim_token && lender.tenant == sessions_.at(holder).process.tenant)
      holder = other;
  }
  Lease& claim = sessions_.HeldBy(holder, *asked.claim);
  const bool resizable = TraitsOf(asked.kind).resizable;
  const bool promise = claim.is_promise() && (resizable || asked.kind == Kind::kParked);
  const bool region = claim.kind == Kind::kRegion && asked.kind == Kind::kClaim;
  if ((claim.kind != Kind::kClaim && !promise && !region) || claim.pool != asked.pool) {
    throw Failure(Code::kInvalidArgument, "lease ", Number(claim.id), " is not a claim on ",
                  context_.pool(asked.pool).spec().name);
  }
  if (claim.broken) throw BrokenPromise();
  if (promise && asked.gang.size > 1) {
    throw Failure(Code::kInvalidArgument,
                  "ranks that ask together cannot use one promise: each rank has its own");
  }
  return &claim;
}

LeaseId RoomRequests::AnswerAtOnce() {
  const LeaseId id = context_.NewId();
  context_.effects.emplace_back(Done{id});
  return id;
}

void RoomRequests::Draw(RoomRequest& request, Lease& claim) {
  Lease& lease = request.lease;
  if (claim.size >= lease.size) {
    request.drawn = claim.is_promise();
    request.source = claim.id;
    lease.owes = claim.owes && request.drawn;
    lease.quota = claim.quota;
    lease.sole = claim.sole && request.drawn && lease.kind == Kind::kClaim;
    if (!request.grows) {
      lease.place = claim.place;
      lease.skipped = claim.skipped;
    }
  }
  leases_.Shrink(claim, claim.size - std::min(claim.size, lease.size), claim.leaving, claim.lazy);
}

RoomRequest& RoomRequests::NewRequest(Name name, Bytes size, Kind kind) {
  const LeaseId id = context_.NewId();
  RoomRequest& request = requests_[id];
  Lease& lease = request.lease;
  lease.id = lease.place = id;
  lease.pool = name.pool;
  request.total = lease.size = RoundUp(size, context_.pool(name.pool).spec().granularity);
  lease.length = size;
  lease.kind = kind;
  lease.tenant = std::move(name.tenant);
  lease.name = std::move(name.text);
  lease.space = std::move(name.space);
  if (kind == Kind::kVersion) {
    lease.naming = Naming::kDraft;
  } else if (lease.named()) {
    names_.Link(lease, Naming::kLinked);
  }
  context_.tenants.Add(lease.tenant, Tenants::UseOf(lease));
  return request;
}

// A trade is meant to keep its holder's memory from growing, so the old slabs do not linger beside
// the new one. Only one that can be the new slab is kept.
void RoomRequests::EndTraded(const Lease& wanted, std::span<const SlabReturn> trade) {
  bool needs_slab = wanted.origin == Origin::kDaemon;
  for (const auto [id, unclean] : trade) {
    Lease& lease = sessions_.HeldBy(wanted.holder->session, id);
    const bool keep = needs_slab && lease.pool == wanted.pool && lease.size == wanted.size;
    if (keep) needs_slab = false;
    leases_.DropHold(lease, wanted.holder->session, !unclean,
                     keep ? LeaseTable::Slab::kMayKeep : LeaseTable::Slab::kDestroy,
                     Cause::kReleased);
  }
}

// Admits the request, has it wait, or refuses it. One that is paid for makes nothing grow, so a
// quota or a limit that has been lowered does not stop it: that would take memory from its holder.
void RoomRequests::AdmitOrEnqueue(RoomRequest& request, const Terms& terms) {
  const auto& [gang, paid, timeout, advice] = terms;
  const Lease& lease = request.lease;
  const LeaseId id = lease.id;
  std::optional<Failure> refusal =
      context_.tenants.Refusal(lease.tenant, Tenants::UseOf(lease), /*counted=*/true);
  const bool alone = gang.size <= 1;
  if (!refusal && alone)
    refusal = paid ? Shut(context_, {&request}) : Unsatisfiable(context_, {&request});
  if (refusal) return Refuse(lease, CannotLease(context_, request, *refusal));
  Queue::Need need{lease.pool, lease.tenant, lease.size, lease.size};
  if (lease.holder && context_.PoolOf(lease).spec().is_gpu) need.pids = {lease.holder->pid};
  const bool follows = request.whole || !request.lazy_regions.empty();
  const bool plain = !follows && !lease.sole;
  if (alone &&
      (paid || (plain && queue_.Fit(need) == Obstacle::kNone && queue_.IsAheadOfAll(request)))) {
    // Before Schedule(), so that no waiter takes the room of its trade.
    context_.PoolOf(lease).Admit(request);
  } else {
    queue_.Add(request, gang);
    if (follows) followers_.insert(id);
    if (request.departure) departures_.insert(id);
    if (!alone) RefuseIfUnsatisfiable(id);
  }
  Schedule();

  if (!requests_.contains(id)) return;
  if (!queue_.Contains(id)) return waiters_.AwaitSlab(request);
  refusal = context_.tenants.Refusal(lease.tenant, Tenants::kWaiter);
  // Room that is held lazily can be had without a timeout too.
  const bool borrows = timeout <= Duration::zero() && queue_.Missing(id) == 0 && queue_.IsDue(id) &&
                       !context_.PoolOf(lease).lazy().empty();
  if (timeout <= Duration::zero() && !borrows) {
    const bool at_quota = queue_.ObstacleOf(lease) == Obstacle::kQuota;
    refusal =
        Failure(Code::kOutOfMemory, Explain(context_, queue_, lease), ".")
            .WithAdvice(Cat(advice, " ", at_quota ? "raise the quota." : Remedy(context_, lease)));
  }
  if (refusal) return Withdraw(id, CannotLease(context_, request, *refusal));
  waiters_.Add({id, lease.holder.value(), lease.full_name(),
                context_.now + (borrows ? kGrace : timeout), lease.kind, lease.size + request.kept,
                lease.group, request.priority});
  if (request.for_slab != 0) top_ups_.insert(id);
  MakeTopUpsGiveWay(lease.pool);
}

// A top-up waits while its rank holds slabs. That is safe only while it waits for leases alone: not
// behind a waiter, nor beside another that holds memory, either of which may be waiting for it.
void RoomRequests::MakeTopUpsGiveWay(PoolId pool) {
  const std::vector<LeaseId> newest_first(top_ups_.rbegin(), top_ups_.rend());
  for (const LeaseId id : newest_first) {
    if (!top_ups_.contains(id) || requests_.at(id).lease.pool != pool) continue;
    const auto is_rival = [&](const auto& entry) {
      const Waiter& other = entry.second;
      return other.id != id && other.name.pool == pool && queue_.Contains(other.id) &&
             sessions_.holders().ProcessHolds(other.holder, pool);
    };
    if (queue_.ObstacleOf(requests_.at(id).lease) == Obstacle::kOrder ||
        std::ranges::any_of(waiters_.all(), is_rival)) {
      Withdraw(id, Failure(Code::kFailedPrecondition,
                           "another waiter may need the slabs that this rank holds: free them "
                           "before waiting"));
    }
  }
}

void RoomRequests::Withdraw(LeaseId id, const Failure& why) {
  const RoomRequest& request = requests_.at(id);
  if (!queue_.Contains(id)) {
    context_.PoolOf(request.lease).Withdraw(request);
    return Refuse(request.lease, why);
  }
  const Failure theirs =
      why.Within("rank ", request.lease.group.rank, " of the group has stopped waiting: ");
  for (const RoomRequest* member : queue_.Remove(id)) {
    Refuse(member->lease, member->lease.id == id ? why : theirs);
  }
}

void RoomRequests::RefuseIfUnsatisfiable(LeaseId id) {
  if (queue_.Missing(id) > 0) return;
  const std::optional<Failure> why = Unsatisfiable(context_, queue_.GangOf(id));
  if (!why) return;
  for (const RoomRequest* request : queue_.Remove(id)) {
    Refuse(request->lease, CannotLease(context_, *request, *why));
  }
}

void RoomRequests::RefuseAdmitted(PoolId pool) {
  std::vector<LeaseId> ids;
  for (const auto& [id, request] : requests_) {
    if (request.lease.pool == pool && !queue_.Contains(id)) ids.push_back(id);
  }
  for (const LeaseId id : ids) Withdraw(id, Shut(context_, {&requests_.at(id)}).value());
}

void RoomRequests::SlabFailed(PoolId pool_id, SlabId slab, const Failure& why) {
  Pool& in = context_.pool(pool_id);
  const bool out_of_memory = why.code() == Code::kOutOfMemory;
  const std::optional<LeaseId> id = in.SlabFailed(slab, out_of_memory);
  if (!id) return;
  const Failure cause(
      why.code(), why.what(),
      out_of_memory ? Cat(". The pool is under its limit: ", in.DescribeHeld(), ".") : "");
  const RoomRequest& request = requests_.at(*id);
  Refuse(request.lease, CannotLease(context_, request, cause).SetDeviceFull(why.device_full()));
}

// REQUIRES: the pool does not know `request`.
void RoomRequests::Refuse(const Lease& request, Failure why) {
  const LeaseId id = request.id;
  COMMPOOL_CHECK(!queue_.Contains(id));
  sessions_.RemoveRequest(request.holder, id);
  context_.tenants.Remove(request.tenant, Tenants::UseOf(request));
  waiters_.Remove(id);
  NoteLeftQueue(id);
  names_.Forget(request);
  requests_.erase(id);
  if (recorded_places_.erase(id) != 0) context_.effects.emplace_back(LeaseChanged{id});
  context_.effects.emplace_back(Refusal{id, std::move(why)});
}

std::optional<RoomRequest> RoomRequests::PlaceOf(LeaseId request) const {
  if (const auto kept = queue_.kept().find(request); kept != queue_.kept().end())
    return kept->second;
  if (!queue_.Contains(request) || queue_.Missing(request) > 0) return std::nullopt;
  RoomRequest waiter = requests_.at(request);
  waiter.lease.place = queue_.PlaceOf(request);
  waiter.lease.size = waiter.total;  // As it will be asked for again.
  return waiter;
}

void RoomRequests::KeepPlace(RoomRequest waiter) {
  places_kept_until_ = context_.now + kPlacesKeptFor;
  recorded_places_.insert(waiter.lease.id);
  waiter.lease.naming = Naming::kNone;
  queue_.KeepPlace(std::move(waiter));
}

}  // namespace commpool::daemon
