// The ledger's way from a request for room to its answer.
#include <algorithm>
#include <utility>

#include "daemon/base/text.h"
#include "daemon/ledger/ledger.h"

namespace commpool::daemon {
namespace {

// A top-up's caller wants the slab, and knows of no claim.
Bytes Wanted(const Lease& request) { return std::max(request.size, request.for_slab); }

std::string CannotLease(const Lease& request, const Pool& pool) {
  const bool claims = request.kind == Kind::kClaim && request.for_slab == 0;
  return Cat(claims ? "cannot claim " : "cannot lease ", FormatBytes(Wanted(request)), " on ",
             pool.spec().name, ": ");
}

}  // namespace

LeaseId Ledger::Request(SessionRequest request) {
  CheckRequest(request);
  Session& session = sessions_.at(request.session);
  Lease& lease = NewRequest(request.pool, request.size, request.kind, session.process.tenant,
                            std::move(request.name));
  const LeaseId id = lease.id;
  lease.holder = Holder{request.session, session.process.pid};
  lease.group = std::move(request.group);
  lease.origin = request.kind == Kind::kClaim ? Origin::kNone : request.origin;
  lease.ttl = request.kind == Kind::kBuffer ? request.ttl : lease_ttl_;
  lease.for_slab = request.for_slab;
  lease.from_holder = holders_.ProcessHolds(*lease.holder, lease.pool);
  if (const std::optional<Holders::RankTurn> turn = holders_.TurnOfRank(lease)) {
    lease.grows = true;
    lease.place = turn->place;
    lease.extra = turn->extra;
  }
  session.requests.insert(id);

  Terms terms{.gang = request.gang,
              .timeout = request.timeout,
              .advice = "Pass timeout= to wait, or raise"};
  const Holdings& holdings = PoolOf(lease).holdings();
  const Bytes before = holdings.Of(lease.tenant);
  if (request.claim) {
    Lease& claim = leases_.at(*request.claim);
    if (!lease.grows && claim.size >= lease.size) {
      lease.place = claim.place;
      lease.extra = claim.extra;
    }
    if (const Bytes taken = std::min(claim.size, lease.size)) {
      PoolOf(claim).Shrink(claim, taken);
      effects_.emplace_back(Event{Cause::kShrunk, claim});
    }
  }
  EndTraded(lease, request.trade);
  terms.paid = holdings.Of(lease.tenant) + lease.size <= before;
  // A rank that holds memory grows at once or fails: two that waited for each other would deadlock.
  // A top-up may wait, because it can be told to give way.
  if (holders_.TurnOfRank(lease) && (lease.for_slab == 0 || terms.timeout == Duration::zero())) {
    terms.timeout = Duration::zero();
    terms.advice =
        "A group that holds memory cannot wait for more: reserve it all at the start, or raise";
  }
  AdmitOrEnqueue(lease, terms);
  return id;
}

LeaseId Ledger::Request(OperatorRequest request) {
  CheckSize(request.size);
  CheckNameIsFree(request.pool, request.tenant, request.name);
  Lease& lease = NewRequest(request.pool, request.size, Kind::kManual, std::move(request.tenant),
                            std::move(request.name));
  const LeaseId id = lease.id;
  lease.ttl = request.ttl;
  lease.tainted = true;  // An operator can give it to any tenant.
  AdmitOrEnqueue(lease, {.advice = "Release or revoke a lease, or raise"});
  return id;
}

void Ledger::Cancel(SessionId session, LeaseId request) {
  if (!sessions_.at(session).requests.contains(request)) return;
  Withdraw(request, Failure(Code::kTimeout, "the wait was cancelled"));
  Schedule();
}

void Ledger::SlabCreated(PoolId pool, SlabId slab) {
  pools_.at(Number(pool)).SlabCreated(slab);
  Schedule();
}

void Ledger::SlabFailed(PoolId pool_id, SlabId slab, const Failure& why) {
  Pool& pool = pools_.at(Number(pool_id));
  const bool out_of_memory = why.code() == Code::kOutOfMemory;
  if (const std::optional<LeaseId> id = pool.SlabFailed(slab, out_of_memory)) {
    const Lease& request = requests_.at(*id);
    std::string message = Cat(CannotLease(request, pool), why.what());
    if (out_of_memory) message += Cat(". The pool is under its limit: ", pool.DescribeHeld(), ".");
    Refuse(request, Failure(why.code(), message).SetDeviceFull(why.device_full()));
  }
  Schedule();
}

void Ledger::SlabFreed(PoolId pool, SlabId slab) {
  pools_.at(Number(pool)).SlabFreed(slab);
  Schedule();
}

std::size_t Ledger::WaitingForRoom(PoolId pool) const {
  return std::ranges::count_if(waiters_, [&](const auto& entry) {
    return entry.second.request.pool == pool && queue_.Contains(entry.first);
  });
}

Obstacle Ledger::ObstacleOf(const Waiter& waiter) const {
  return queue_.Contains(waiter.request.id) ? queue_.ObstacleOf(waiter.request) : Obstacle::kName;
}

std::string Ledger::Explain(const Waiter& waiter) const {
  return Explain(waiter.request, ObstacleOf(waiter));
}

void Ledger::CheckRequest(const SessionRequest& request) const {
  // A rank with nothing to ask for must still come, or its gang would never be whole.
  if (request.size != 0 || request.gang.size <= 1) CheckSize(request.size);
  if (request.for_slab != 0) CheckSize(request.for_slab);
  if (request.origin == Origin::kClient && !pool(request.pool).spec().is_gpu) {
    throw Failure(Code::kInvalidArgument, "only a GPU slab can be created by the client");
  }
  if (request.gang.size > std::max(request.group.size, 1U)) {
    throw Failure(Code::kInvalidArgument, "a party of ", request.gang.size,
                  " is larger than its group");
  }
  if (request.kind == Kind::kBuffer && (request.ttl <= Duration() || request.ttl > limits().ttl)) {
    throw Failure(Code::kInvalidArgument, "a buffer's time to live must be above zero and at most ",
                  FormatDuration(limits().ttl), ", which is the daemon's limits.ttl");
  }
  CheckNameIsFree(request.pool, sessions_.at(request.session).process.tenant, request.name);
  CheckReturns(request.session, request.trade);
  if (!request.claim) return;
  const Lease& claim = HeldBy(request.session, *request.claim);
  if (claim.kind != Kind::kClaim || claim.pool != request.pool) {
    throw Failure(Code::kInvalidArgument, "lease ", Number(claim.id), " is not a claim on ",
                  pool(request.pool).spec().name);
  }
}

Lease& Ledger::NewRequest(PoolId pool_id, Bytes size, Kind kind, std::string tenant,
                          std::string name) {
  const LeaseId id{++last_lease_};
  Lease& lease = requests_[id];
  lease.id = lease.place = id;
  lease.pool = pool_id;
  lease.size = RoundUp(size, pool(pool_id).spec().granularity);
  lease.length = size;
  lease.kind = kind;
  lease.tenant = std::move(tenant);
  lease.name = std::move(name);
  Link(lease);
  tenants_.Add(lease.tenant, Tenants::UseOf(lease));
  return lease;
}

// A trade is meant to keep its holder's memory from growing, so the old slabs do not linger beside
// the new one. Only one that can be the new slab is kept.
void Ledger::EndTraded(const Lease& request, std::span<const SlabReturn> trade) {
  bool wanted = request.origin == Origin::kDaemon;
  for (const auto [id, unclean] : trade) {
    Lease& lease = leases_.at(id);
    const bool keep = wanted && lease.pool == request.pool && lease.size == request.size;
    if (keep) wanted = false;
    DropHold(lease, request.holder->session, !unclean, keep ? Slab::kMayKeep : Slab::kDestroy,
             Cause::kReleased);
  }
}

// Admits the request, has it wait, or refuses it. One that is paid for makes nothing grow, so a
// quota or a limit that has been lowered does not stop it: that would take memory from its holder.
void Ledger::AdmitOrEnqueue(Lease& request, const Terms& terms) {
  const auto& [gang, paid, timeout, advice] = terms;
  const LeaseId id = request.id;
  Pool& pool = PoolOf(request);
  const Tenants::Use use = Tenants::UseOf(request);
  std::optional<Failure> refusal = tenants_.Refusal(request.tenant, use, /*counted=*/true);
  const bool alone = gang.size <= 1;
  if (!refusal && alone) refusal = paid ? Shut({&request}) : Unsatisfiable({&request});
  const Queue::Need need{request.pool, request.tenant, request.size, request.size};
  if (refusal) {
    Refuse(request, Failure(refusal->code(), CannotLease(request, pool), refusal->what()));
  } else if (alone &&
             (paid || (queue_.Fit(need) == Obstacle::kNone && queue_.IsAheadOfAll(request)))) {
    pool.Admit(request);  // Before Schedule(), so that no waiter takes the room of its trade.
  } else {
    queue_.Add(request, gang);
    if (!alone) RefuseIfUnsatisfiable(id);
  }
  Schedule();

  if (!requests_.contains(id)) return;
  if (!queue_.Contains(id)) return request_deadlines_.Set(id, now_ + kSlabWorkLimit);
  refusal = tenants_.Refusal(request.tenant, Tenants::kWaiter);
  if (timeout <= Duration::zero()) {
    const Obstacle obstacle = queue_.ObstacleOf(request);
    refusal = Failure(Code::kOutOfMemory, Explain(request, obstacle), ". ", advice,
                      obstacle == Obstacle::kQuota ? " the quota." : " the limit.");
  }
  if (refusal) {
    Withdraw(id, Failure(refusal->code(), CannotLease(request, pool), refusal->what()));
  } else {
    StartWaiting(request, timeout);
    if (request.for_slab != 0) top_ups_.insert(id);
    MakeTopUpsGiveWay(request.pool);
  }
  Schedule();
}

// A top-up waits while its rank holds slabs. That is safe only while it waits for leases alone: not
// behind a waiter, nor beside another that holds memory, either of which may be waiting for it.
void Ledger::MakeTopUpsGiveWay(PoolId pool) {
  const std::vector<LeaseId> newest_first(top_ups_.rbegin(), top_ups_.rend());
  for (const LeaseId id : newest_first) {
    if (!top_ups_.contains(id) || requests_.at(id).pool != pool) continue;
    const auto is_rival = [&](const auto& entry) {
      const Lease& other = entry.second.request;
      return other.id != id && other.pool == pool && queue_.Contains(other.id) &&
             holders_.ProcessHolds(*other.holder, pool);
    };
    if (queue_.ObstacleOf(requests_.at(id)) == Obstacle::kTurn ||
        std::ranges::any_of(waiters_, is_rival)) {
      Withdraw(id, Failure(Code::kFailedPrecondition,
                           "another waiter may need the slabs that this rank holds: give them up "
                           "before waiting"));
    }
  }
}

// A cordoned pool still serves those that hold something in it, so that they can finish.
std::optional<Failure> Ledger::Shut(const Queue::Requests& requests) const {
  for (const Lease* request : requests) {
    const std::string& name = pool(request->pool).spec().name;
    const PoolState state = policy_.StateOf(name);
    if (state == PoolState::kOpen || (state == PoolState::kCordoned && request->from_holder)) {
      continue;
    }
    return Failure(Code::kUnavailable, "an operator is draining ", name,
                   ". `commpoolctl drain --undo` opens it again.");
  }
  return std::nullopt;
}

// Why no wait could bring these requests their room, if that is so.
std::optional<Failure> Ledger::Unsatisfiable(const Queue::Requests& requests) const {
  if (std::optional<Failure> shut = Shut(requests)) return shut;
  for (Queue::Need& need : Queue::Needs(requests)) {
    if (requests.size() == 1) need.of_pool = need.of_tenant = Wanted(*requests.front());
    const PoolId id = need.pool;
    const std::string& tenant = need.tenant;
    const PoolSpec& spec = pool(id).spec();
    const std::optional<Bytes> quota = policy_.QuotaOf(spec.name, tenant);
    if (need.of_pool <= spec.limit && need.of_tenant <= quota.value_or(need.of_tenant)) continue;
    const std::string that = requests.size() == 1
                                 ? "that is"
                                 : Cat("the group's ranks need ", FormatBytes(need.of_pool), " of ",
                                       spec.name, " together, which is");
    if (need.of_pool > spec.limit) {
      return Failure(Code::kOutOfMemory, that, " more than the pool's limit; ",
                     pool(id).DescribeHeld(), ". Ask for less, or raise the limit.");
    }
    return Failure(Code::kOutOfMemory, that, " more than the quota of tenant ", Printable(tenant),
                   ", ", FormatBytes(*quota), ". Ask for less, or raise the quota.");
  }
  return std::nullopt;
}

// REQUIRES: the request is in the queue.
void Ledger::RefuseIfUnsatisfiable(LeaseId id) {
  if (queue_.Missing(id) > 0) return;
  const std::optional<Failure> why = Unsatisfiable(queue_.GangOf(id));
  if (!why) return;
  for (const Lease* request : queue_.Remove(id)) {
    Refuse(*request, Failure(why->code(), CannotLease(*request, PoolOf(*request)), why->what()));
  }
}

std::string Ledger::Explain(const Lease& request, Obstacle obstacle) const {
  const Pool& in = pool(request.pool);
  switch (obstacle) {
    case Obstacle::kQuota: {
      const Bytes quota = policy_.QuotaOf(in.spec().name, request.tenant).value();
      const std::string holders = in.holdings().Describe(request.tenant);
      return Cat("tenant ", Printable(request.tenant), " holds ",
                 FormatBytes(in.holdings().Of(request.tenant)), " of its quota of ",
                 FormatBytes(quota), holders.empty() ? "" : ", most by ", holders);
    }
    case Obstacle::kTurn:
      return Cat(in.DescribeHeld(), ", and an earlier request is waiting for the rest");
    case Obstacle::kPeers:
      if (const std::uint32_t missing = queue_.Missing(request.id)) {
        return Cat(missing, " more of its group's ranks on this node must ask first");
      }
      for (const Lease* peer : queue_.GangOf(request.id)) {
        const Obstacle theirs = queue_.ObstacleOf(*peer);
        if (theirs == Obstacle::kPeers) continue;
        return Cat("rank ", peer->group.rank, " of its group has no room on ",
                   pool(peer->pool).spec().name, ", where ", Explain(*peer, theirs));
      }
      break;
    case Obstacle::kName:
      return ExplainName(request);
    case Obstacle::kRoom:
    case Obstacle::kNone:
      break;
  }
  return in.DescribeHeld();
}

void Ledger::StartWaiting(const Lease& request, Duration timeout) {
  waiters_.emplace(request.id, Waiter{request, now_, now_ + timeout});
  tenants_.Add(request.tenant, Tenants::kWaiter);
  request_deadlines_.Set(request.id, now_ + timeout);
}

void Ledger::StopWaiting(LeaseId id) {
  request_deadlines_.Clear(id);
  top_ups_.erase(id);
  if (const auto waiter = waiters_.extract(id)) {
    tenants_.Remove(waiter.mapped().request.tenant, Tenants::kWaiter);
  }
}

void Ledger::TimeOut(LeaseId id) {
  const auto waiter = waiters_.find(id);
  const Lease& request = waiter != waiters_.end() ? waiter->second.request : requests_.at(id);
  const bool for_name = !requests_.contains(id);
  const std::string what =
      Cat("timed out waiting for ", for_name ? Quoted(request.name) : FormatBytes(Wanted(request)),
          " on ", PoolOf(request).spec().name, ": ");
  if (waiter == waiters_.end()) {
    Withdraw(id, Failure(Code::kTimeout, what, "it has its room, but the daemon has been creating ",
                         "or freeing a slab for ", FormatDuration(kSlabWorkLimit),
                         ". The driver may be hung."));
  } else {
    Withdraw(id, Failure(Code::kTimeout, what, Explain(waiter->second),
                         for_name ? "." : ". Wait longer, or raise the limit."));
  }
}

// Refuses a request, whatever its stage. The rest of its gang fall with it.
void Ledger::Withdraw(LeaseId id, const Failure& why) {
  const auto request = requests_.find(id);
  if (request == requests_.end()) {
    StopOpening(id);
    effects_.emplace_back(Refusal{id, why});
  } else if (queue_.Contains(id)) {
    const Failure theirs(why.code(), "rank ", request->second.group.rank,
                         " of the group has stopped waiting: ", why.what());
    for (const Lease* member : queue_.Remove(id)) Refuse(*member, member->id == id ? why : theirs);
  } else {
    PoolOf(request->second).Withdraw(request->second);
    Refuse(request->second, why);
  }
}

// REQUIRES: neither the queue nor the pool knows `request`.
void Ledger::Refuse(const Lease& request, Failure why) {
  const LeaseId id = request.id;
  if (request.holder) sessions_.at(request.holder->session).requests.erase(id);
  tenants_.Remove(request.tenant, Tenants::UseOf(request));
  StopWaiting(id);
  if (request.linked) {
    names_.erase({request.pool, request.tenant, request.name});
    WakeOpeners(request.pool, request.name);  // It may have hidden another tenant's.
  }
  requests_.erase(id);
  if (recorded_places_.erase(id) != 0) effects_.emplace_back(LeaseChanged{id});
  effects_.emplace_back(Refusal{id, std::move(why)});
}

void Ledger::Schedule() {
  // A grant makes a holder, whose other requests may then pass.
  for (bool granted = true; std::exchange(granted, false);) {
    for (const Lease* request : queue_.Admit()) {
      StopWaiting(request->id);
      request_deadlines_.Set(request->id, now_ + kSlabWorkLimit);
    }
    for (Pool& pool : pools_) {
      for (const Pool::Ready ready : pool.Schedule()) {
        Grant(ready);
        granted = !queue_.empty();
      }
    }
  }
  for (const LeaseId id : queue_.TakeChanges()) {
    if (queue_.Contains(id)) recorded_places_.insert(id);
    if (recorded_places_.contains(id)) effects_.emplace_back(LeaseChanged{id});
    if (!requests_.contains(id)) recorded_places_.erase(id);
  }
}

void Ledger::Grant(Pool::Ready ready) {
  Lease& lease = leases_.insert(leases_.end(), requests_.extract(ready.lease))->second;
  lease.slab = ready.slab;
  lease.has_slab = lease.origin == Origin::kDaemon;
  request_deadlines_.Clear(lease.id);
  recorded_places_.erase(lease.id);
  if (lease.holder) {
    sessions_.at(lease.holder->session).requests.erase(lease.id);
    AddHold(lease, lease.holder->session);
  } else {
    lease.published = true;
    lease_deadlines_.Set(lease.id, now_ + lease.ttl);
  }
  lease.state = StateOf(lease);
  effects_.emplace_back(Event{Cause::kGranted, lease});
  if (lease.published) WakeOpeners(lease.pool, lease.name);
}

}  // namespace commpool::daemon
