#include "daemon/ledger/room_requests.h"

#include <algorithm>
#include <utility>

#include "common/check.h"
#include "daemon/ledger/explain.h"

namespace commpool::daemon {
namespace {

bool HasOwnTtl(Kind kind) { return kind == Kind::kBuffer || kind == Kind::kVersion; }

}  // namespace

const Lease* RoomRequests::Find(LeaseId id) const {
  const auto found = requests_.find(id);
  return found == requests_.end() ? nullptr : &found->second;
}

LeaseId RoomRequests::Add(SessionRequest request) {
  Check(request);
  const SessionTable::Session& session = sessions_.at(request.session);
  Lease& lease = NewRequest(
      {request.pool, session.process.tenant, std::move(request.name), std::move(request.space)},
      request.size, request.kind);
  const LeaseId id = lease.id;
  lease.holder = Holder{request.session, session.process.pid};
  lease.group = std::move(request.group);
  lease.origin = lease.is_room() ? Origin::kNone : request.origin;
  lease.ttl = HasOwnTtl(request.kind) ? request.ttl : context_.lease_ttl;
  lease.version = request.version;
  lease.for_slab = request.for_slab;
  lease.priority = request.priority;
  lease.parked = request.parked;
  lease.parked_from = request.parked_from;
  lease.into = request.into.value_or(LeaseId{});
  lease.until = context_.now + request.timeout;
  lease.gradual = lease.kind == Kind::kPromise && request.timeout > Duration::zero();
  lease.from_holder = sessions_.holders().ProcessHolds(*lease.holder, lease.pool);
  if (const std::optional<Holders::RankTurn> turn = sessions_.holders().TurnOfRank(lease)) {
    lease.grows = true;
    lease.place = turn->place;
    lease.extra = turn->extra;
  }
  sessions_.AddRequest(lease);

  Terms terms{.gang = request.gang,
              .timeout = request.timeout,
              .advice = "Pass timeout= to wait, or raise"};
  const Holdings& holdings = context_.PoolOf(lease).holdings();
  const Bytes before = holdings.Of(lease.tenant);
  if (request.claim) {
    Draw(lease, sessions_.HeldBy(request.claim_holder.value_or(request.session), *request.claim));
  }
  EndTraded(lease, request.trade);
  terms.paid = holdings.Of(lease.tenant) + lease.size <= before;
  // A rank that holds memory grows at once or fails: two that waited for each other would deadlock.
  // A top-up may wait, because it can be told to give way.
  if (sessions_.holders().TurnOfRank(lease) &&
      (lease.for_slab == 0 || terms.timeout == Duration::zero())) {
    terms.timeout = Duration::zero();
    terms.advice =
        "A group that holds memory cannot wait for more: reserve it all at the start, or raise";
  }
  AdmitOrEnqueue(lease, terms);
  return id;
}

LeaseId RoomRequests::Add(OperatorRequest request) {
  CheckSize(request.size);
  const Name name{request.pool, std::move(request.tenant), std::move(request.name),
                  std::move(request.space)};
  names_.CheckIsFree(name, Kind::kManual, "");
  Lease& lease = NewRequest(name, request.size, Kind::kManual);
  const LeaseId id = lease.id;
  lease.ttl = request.ttl;
  lease.tainted = true;  // An operator can give it to any tenant.
  AdmitOrEnqueue(lease, {.advice = "Release or revoke a lease, or raise"});
  return id;
}

void RoomRequests::Check(const SessionRequest& request) const {
  // A rank with nothing to ask for must still come, or its gang would never be whole.
  if (request.size != 0 || request.gang.size <= 1) CheckSize(request.size);
  if (request.for_slab != 0) CheckSize(request.for_slab);
  if (request.origin == Origin::kClient && !context_.pool(request.pool).spec().is_gpu) {
    throw Failure(Code::kInvalidArgument, "only a GPU slab can be created by the client");
  }
  if (request.gang.size > std::max(request.group.size, 1U)) {
    throw Failure(Code::kInvalidArgument, "the request says that ", request.gang.size,
                  " ranks ask together, but its group has fewer");
  }
  if (HasOwnTtl(request.kind) &&
      (request.ttl <= Duration() || request.ttl > context_.tenants.limits.ttl)) {
    throw Failure(Code::kInvalidArgument, "a buffer's time to live must be above zero and at most ",
                  FormatDuration(context_.tenants.limits.ttl),
                  ", which is the daemon's limits.ttl");
  }
  const std::string& tenant = sessions_.at(request.session).process.tenant;
  names_.CheckIsFree({request.pool, tenant, request.name, request.space}, request.kind,
                     request.group.job);
  sessions_.CheckReturns(request.session, request.trade);
  if (!request.claim) return;
  const Lease& claim =
      sessions_.HeldBy(request.claim_holder.value_or(request.session), *request.claim);
  const bool takes_promise = request.kind == Kind::kClaim || request.kind == Kind::kRegion;
  if ((claim.kind != Kind::kClaim && (claim.kind != Kind::kPromise || !takes_promise)) ||
      claim.pool != request.pool) {
    throw Failure(Code::kInvalidArgument, "lease ", Number(claim.id), " is not a claim on ",
                  context_.pool(request.pool).spec().name);
  }
  if (claim.kind == Kind::kPromise && request.gang.size > 1) {
    throw Failure(Code::kInvalidArgument,
                  "ranks that ask together cannot use one promise: each rank has its own");
  }
}

void RoomRequests::Draw(Lease& request, Lease& claim) {
  if (claim.size >= request.size) {
    request.drawn = claim.kind == Kind::kPromise;
    if (!request.grows) {
      request.place = claim.place;
      request.extra = claim.extra;
    }
  }
  leases_.Shrink(claim, claim.size - std::min(claim.size, request.size), claim.leaving);
}

Lease& RoomRequests::NewRequest(Name name, Bytes size, Kind kind) {
  const LeaseId id = context_.NewId();
  Lease& lease = requests_[id];
  lease.id = lease.place = id;
  lease.pool = name.pool;
  lease.size = RoundUp(size, context_.pool(name.pool).spec().granularity);
  lease.length = size;
  lease.kind = kind;
  lease.tenant = std::move(name.tenant);
  lease.name = std::move(name.text);
  lease.space = std::move(name.space);
  lease.draft = kind == Kind::kVersion;
  if (!lease.draft) names_.Link(lease);
  context_.tenants.Add(lease.tenant, Tenants::UseOf(lease));
  return lease;
}

// A trade is meant to keep its holder's memory from growing, so the old slabs do not linger beside
// the new one. Only one that can be the new slab is kept.
void RoomRequests::EndTraded(const Lease& request, std::span<const SlabReturn> trade) {
  bool wanted = request.origin == Origin::kDaemon;
  for (const auto [id, unclean] : trade) {
    Lease& lease = sessions_.HeldBy(request.holder->session, id);
    const bool keep = wanted && lease.pool == request.pool && lease.size == request.size;
    if (keep) wanted = false;
    leases_.DropHold(lease, request.holder->session, !unclean,
                     keep ? LeaseTable::Slab::kMayKeep : LeaseTable::Slab::kDestroy,
                     Cause::kReleased);
  }
}

// Admits the request, has it wait, or refuses it. One that is paid for makes nothing grow, so a
// quota or a limit that has been lowered does not stop it: that would take memory from its holder.
void RoomRequests::AdmitOrEnqueue(Lease& request, const Terms& terms) {
  const auto& [gang, paid, timeout, advice] = terms;
  const LeaseId id = request.id;
  Pool& pool = context_.PoolOf(request);
  const Tenants::Use use = Tenants::UseOf(request);
  std::optional<Failure> refusal = context_.tenants.Refusal(request.tenant, use, /*counted=*/true);
  const bool alone = gang.size <= 1;
  if (!refusal && alone)
    refusal = paid ? Shut(context_, {&request}) : Unsatisfiable(context_, {&request});
  const Queue::Need need{request.pool, request.tenant, request.size, request.size};
  if (refusal) {
    Refuse(request, CannotLease(context_, request, *refusal));
  } else if (alone &&
             (paid || (queue_.Fit(need) == Obstacle::kNone && queue_.IsAheadOfAll(request)))) {
    pool.Admit(request);  // Before Schedule(), so that no waiter takes the room of its trade.
  } else {
    queue_.Add(request, gang);
    if (!alone) RefuseIfUnsatisfiable(id);
  }
  Schedule();

  if (!requests_.contains(id)) return;
  if (!queue_.Contains(id)) return waiters_.AwaitSlab(request);
  refusal = context_.tenants.Refusal(request.tenant, Tenants::kWaiter);
  if (timeout <= Duration::zero()) {
    const Obstacle obstacle = queue_.ObstacleOf(request);
    refusal = Failure(Code::kOutOfMemory, Explain(context_, queue_, request), ". ", advice,
                      obstacle == Obstacle::kQuota ? " the quota." : " the limit.");
  }
  if (refusal) {
    Withdraw(id, CannotLease(context_, request, *refusal));
  } else {
    waiters_.Add(request, timeout);
    if (request.for_slab != 0) top_ups_.insert(id);
    MakeTopUpsGiveWay(request.pool);
  }
  Schedule();
}

// A top-up waits while its rank holds slabs. That is safe only while it waits for leases alone: not
// behind a waiter, nor beside another that holds memory, either of which may be waiting for it.
void RoomRequests::MakeTopUpsGiveWay(PoolId pool) {
  const std::vector<LeaseId> newest_first(top_ups_.rbegin(), top_ups_.rend());
  for (const LeaseId id : newest_first) {
    if (!top_ups_.contains(id) || requests_.at(id).pool != pool) continue;
    const auto is_rival = [&](const auto& entry) {
      const Lease& other = entry.second.request;
      return other.id != id && other.pool == pool && queue_.Contains(other.id) &&
             sessions_.holders().ProcessHolds(*other.holder, pool);
    };
    if (queue_.ObstacleOf(requests_.at(id)) == Obstacle::kTurn ||
        std::ranges::any_of(waiters_.all(), is_rival)) {
      Withdraw(id, Failure(Code::kFailedPrecondition,
                           "another waiter may need the slabs that this rank holds: free them "
                           "before waiting"));
    }
  }
}

void RoomRequests::Schedule() {
  if (context_.now >= places_kept_until_) queue_.DropKeptPlaces();
  // A grant makes a holder, whose other requests may then pass.
  for (bool granted = true; std::exchange(granted, false);) {
    for (const Lease* request : queue_.Admit()) {
      top_ups_.erase(request->id);
      waiters_.AwaitSlab(*request);
    }
    for (Pool& pool : context_.pools) {
      for (const Pool::Ready ready : pool.Schedule()) {
        waiters_.Remove(ready.lease);
        const bool recorded = recorded_places_.erase(ready.lease) != 0;
        LeaseTable::Leases::node_type request = requests_.extract(ready.lease);
        if (request.mapped().into == LeaseId{}) {
          leases_.Grant(std::move(request), ready.slab);
        } else {
          leases_.Merge(request.mapped());
          if (recorded) context_.effects.emplace_back(LeaseChanged{ready.lease});
        }
        granted = !queue_.empty();
      }
    }
  }
  for (const LeaseId id : queue_.TakeChanges()) {
    if (queue_.Contains(id)) recorded_places_.insert(id);
    if (recorded_places_.contains(id)) context_.effects.emplace_back(LeaseChanged{id});
    if (!requests_.contains(id)) recorded_places_.erase(id);
  }
}

void RoomRequests::Withdraw(LeaseId id, const Failure& why) {
  const Lease& request = requests_.at(id);
  if (!queue_.Contains(id)) {
    context_.PoolOf(request).Withdraw(request);
    return Refuse(request, why);
  }
  const Failure theirs(why.code(), "rank ", request.group.rank,
                       " of the group has stopped waiting: ", why.what());
  for (const Lease* member : queue_.Remove(id)) Refuse(*member, member->id == id ? why : theirs);
}

void RoomRequests::RefuseIfUnsatisfiable(LeaseId id) {
  if (queue_.Missing(id) > 0) return;
  const std::optional<Failure> why = Unsatisfiable(context_, queue_.GangOf(id));
  if (!why) return;
  for (const Lease* request : queue_.Remove(id)) {
    Refuse(*request, CannotLease(context_, *request, *why));
  }
}

void RoomRequests::RefuseAdmitted(PoolId pool) {
  std::vector<LeaseId> ids;
  for (const auto& [id, request] : requests_) {
    if (request.pool == pool && !queue_.Contains(id)) ids.push_back(id);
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
  const Lease& request = requests_.at(*id);
  Refuse(request, CannotLease(context_, request, cause).SetDeviceFull(why.device_full()));
}

// REQUIRES: the pool does not know `request`.
void RoomRequests::Refuse(const Lease& request, Failure why) {
  const LeaseId id = request.id;
  COMMPOOL_CHECK(!queue_.Contains(id));
  sessions_.RemoveRequest(request);
  context_.tenants.Remove(request.tenant, Tenants::UseOf(request));
  waiters_.Remove(id);
  top_ups_.erase(id);
  names_.Forget(request);
  requests_.erase(id);
  if (recorded_places_.erase(id) != 0) context_.effects.emplace_back(LeaseChanged{id});
  context_.effects.emplace_back(Refusal{id, std::move(why)});
}

std::optional<Lease> RoomRequests::PlaceOf(LeaseId request) const {
  if (const auto kept = queue_.kept().find(request); kept != queue_.kept().end())
    return kept->second;
  if (!queue_.Contains(request) || queue_.Missing(request) > 0) return std::nullopt;
  Lease waiter = requests_.at(request);
  waiter.place = queue_.PlaceOf(request);
  return waiter;
}

void RoomRequests::KeepPlace(Lease waiter) {
  places_kept_until_ = context_.now + kPlacesKeptFor;
  recorded_places_.insert(waiter.id);
  waiter.linked = false;
  queue_.KeepPlace(std::move(waiter));
}

}  // namespace commpool::daemon
