// The ledger's way from a request to its answer: who may wait, and who may pass those who do.
#include <utility>

#include "daemon/ledger/ledger.h"
#include "daemon/text.h"

namespace commpool::daemon {
namespace {

std::string CannotLease(const Lease& request, const Pool& pool) {
  return Cat("cannot lease ", FormatBytes(request.size), " on ", pool.spec().name, ": ");
}

// Why a request that the limit allows cannot have its room now.
std::string WhatIsInTheWay(const Lease& request, const Pool& pool) {
  if (!pool.HasRoom(request.size)) return pool.DescribeHeld();
  return Cat(pool.DescribeHeld(), ", and an earlier request is waiting for the rest");
}

}  // namespace

LeaseId Ledger::Request(SessionRequest request) {
  CheckSize(request.size);
  if (request.origin == Origin::kClient && !pool(request.pool).spec().is_gpu) {
    throw Failure(Code::kInvalidArgument, "only a GPU slab can be created by the client");
  }
  CheckReturns(request.session, request.trade);

  Session& session = sessions_.at(request.session);
  Lease& lease = NewRequest(request.pool, request.size, session.tenant);
  const LeaseId id = lease.id;
  lease.holder = Holder{request.session, session.pid};
  lease.group = std::move(request.group);
  lease.origin = request.origin;
  lease.ttl = lease_ttl_;
  session.requests.insert(id);

  // A rank that holds memory grows at once or fails: two that waited for each other would deadlock.
  // Since it cannot join the queue, it may pass it. So may one that trades in its last slabs.
  const bool may_pass = session.slabs_by_rank.contains(RankOf(lease));
  EndTraded(lease, request.trade);
  const bool may_wait = !session.slabs_by_rank.contains(RankOf(lease));

  Pool& pool = PoolOf(lease);
  if (pool.HasRoom(lease.size) && (may_pass || !pool.HasWaiters())) {
    pool.Admit(lease);
  } else if (!may_wait) {
    RefuseForRoom(lease,
                  "A group that holds memory cannot wait for more: reserve it all at the start, "
                  "or raise the limit.");
  } else if (request.timeout <= Duration::zero() || lease.size > pool.spec().limit) {
    RefuseForRoom(lease, "Pass timeout= to wait, or raise the limit.");
  } else if (session.requests.size() > kMaxWaitersPerSession) {
    RefuseForRoom(lease,
                  Cat("At most ", kMaxWaitersPerSession, " requests of a session may wait."));
  } else {
    pool.Enqueue(lease);
    wait_deadlines_.Set(id, now_ + request.timeout);
  }
  Settle();
  return id;
}

LeaseId Ledger::Request(OperatorRequest request) {
  CheckSize(request.size);
  const NameKey name{request.pool, request.tenant, request.name};
  if (const auto taken = names_.find(name); taken != names_.end()) {
    throw NameTaken(Code::kFailedPrecondition, "tenant ", Printable(request.tenant),
                    " already has a lease named ", Quoted(request.name), " on ",
                    pool(request.pool).spec().name, ": lease ", Number(taken->second));
  }

  Lease& lease = NewRequest(request.pool, request.size, std::move(request.tenant));
  const LeaseId id = lease.id;
  lease.name = std::move(request.name);
  lease.ttl = request.ttl;
  if (!lease.name.empty()) names_.emplace(name, id);

  if (Pool& pool = PoolOf(lease); pool.HasRoom(lease.size) && !pool.HasWaiters()) {
    pool.Admit(lease);
  } else {
    RefuseForRoom(lease, "Release or revoke a lease, or raise the limit.");
  }
  Settle();
  return id;
}

void Ledger::SlabCreated(PoolId pool, SlabId slab) {
  pools_.at(Number(pool)).SlabCreated(slab);
  Settle();
}

void Ledger::SlabFailed(PoolId pool_id, SlabId slab, const Failure& why) {
  Pool& pool = pools_.at(Number(pool_id));
  const bool out_of_memory = why.code() == Code::kOutOfMemory;
  if (const std::optional<LeaseId> id = pool.SlabFailed(slab, out_of_memory)) {
    const Lease& request = requests_.at(*id);
    std::string message = Cat(CannotLease(request, pool), why.what());
    if (out_of_memory) message += Cat(". The pool is under its limit: ", pool.DescribeHeld(), ".");
    Refuse(request, Failure(why.code(), message));
  }
  Settle();
}

void Ledger::SlabFreed(PoolId pool, SlabId slab) {
  pools_.at(Number(pool)).SlabFreed(slab);
  Settle();
}

Lease& Ledger::NewRequest(PoolId pool_id, Bytes size, std::string tenant) {
  const LeaseId id{++last_lease_};
  Lease& lease = requests_[id];
  lease.id = id;
  lease.pool = pool_id;
  lease.size = RoundUp(size, pool(pool_id).spec().granularity);
  lease.tenant = std::move(tenant);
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
    LetGo(lease, !unclean, keep ? Slab::kMayKeep : Slab::kDestroy, Cause::kReleased);
  }
}

void Ledger::RefuseForRoom(const Lease& request, std::string_view advice) {
  const Pool& pool = PoolOf(request);
  const std::string reason = request.size > pool.spec().limit
                                 ? Cat("that is more than the pool's limit; ", pool.DescribeHeld(),
                                       ". Ask for less, or raise the limit.")
                                 : Cat(WhatIsInTheWay(request, pool), ". ", advice);
  Refuse(request, Failure(Code::kOutOfMemory, CannotLease(request, pool), reason));
}

void Ledger::TimeOut(LeaseId id) {
  const Lease& request = requests_.at(id);
  Pool& pool = PoolOf(request);
  // Once it is admitted, it waits only for the daemon's own work.
  if (!pool.IsWaiting(id)) return;
  pool.Withdraw(request);
  Refuse(request, Failure(Code::kTimeout, "timed out waiting for ", FormatBytes(request.size),
                          " on ", pool.spec().name, ": ", WhatIsInTheWay(request, pool),
                          ". Wait longer, or raise the limit."));
}

void Ledger::RefuseAll(Session& session) {
  while (!session.requests.empty()) {
    const Lease& request = requests_.at(*session.requests.begin());
    PoolOf(request).Withdraw(request);
    Refuse(request, Failure(Code::kFailedPrecondition, "the session ended before the grant"));
  }
}

// REQUIRES: the pool does not know `request`.
void Ledger::Refuse(const Lease& request, Failure why) {
  const LeaseId id = request.id;
  if (request.holder) sessions_.at(request.holder->session).requests.erase(id);
  if (!request.name.empty()) names_.erase(NameOf(request));
  wait_deadlines_.Clear(id);
  requests_.erase(id);
  effects_.emplace_back(Refusal{id, std::move(why)});
}

void Ledger::Settle() {
  for (Pool& pool : pools_) {
    for (const Pool::Ready ready : pool.Settle()) Grant(ready);
  }
}

void Ledger::Grant(Pool::Ready ready) {
  Lease& lease = leases_.insert(leases_.end(), requests_.extract(ready.lease))->second;
  lease.slab = ready.slab;
  wait_deadlines_.Clear(lease.id);
  if (lease.holder) {
    Session& session = sessions_.at(lease.holder->session);
    session.requests.erase(lease.id);
    session.leases.emplace(lease.id, &lease);
    ++session.slabs_by_rank[RankOf(lease)];
    if (session.expired) lease.state = LeaseState::kExpired;
  } else {
    lease_deadlines_.Set(lease.id, now_ + lease.ttl);
  }
  effects_.emplace_back(Event{Cause::kGranted, lease});
}

}  // namespace commpool::daemon
