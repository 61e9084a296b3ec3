// The part of RoomRequests that moves the queue on.
#include <algorithm>

#include "daemon/base/text.h"
#include "daemon/ledger/explain.h"
#include "daemon/ledger/room_requests.h"
#include "daemon/ledger/swaps.h"

namespace commpool::daemon {

// REQUIRES: the request is in the queue.
void RoomRequests::FollowHoldings(RoomRequest& request) {
  Lease& lease = request.lease;
  const Pool& pool = context_.PoolOf(lease);
  Bytes kept = 0;
  Bytes leaving = 0;
  for (const auto& [id, claim] : pool.lazy()) {
    if (!request.Keeps(*claim)) continue;
    kept += claim->size - claim->leaving;
    leaving += claim->leaving;
  }
  Bytes size = request.total - std::min(request.total, kept);
  if (request.whole) {
    // It takes what the card has left, unless that is so little that it would hardly do.
    const Bytes left = pool.LimitFor(Queue::Needs(queue_.GangOf(lease.id)).front().pids);
    const Bytes limit = std::max(left, pool.spec().limit - pool.spec().limit / 4);
    const Bytes quota = context_.policy.QuotaOf(pool.spec().name, lease.tenant).value_or(limit);
    const auto here = [&](const RoomRequest* rank) { return rank->lease.pool == lease.pool; };
    const Bytes share =
        std::min(limit, quota) / std::ranges::count_if(queue_.GangOf(lease.id), here);
    const Bytes own =
        std::max(pool.totals().OfProcess(lease.holder.value().pid), kept + leaving) - leaving;
    const Bytes granularity = pool.spec().granularity;
    size = std::max(size, (share - std::min(share, own)) / granularity * granularity);
  }
  if (size == lease.size && kept == request.kept) return;
  lease.size = size;
  request.kept = kept;
  queue_.Resize(lease.id);
}

// Returns whether that may have changed what others can have.
bool RoomRequests::AdmitAll() {
  for (const LeaseId id : followers_) FollowHoldings(requests_.at(id));
  Queue::Requests admitted = queue_.Admit();
  if (admitted.empty() && !departures_.empty()) admitted = AdmitSwap();
  for (const RoomRequest* request : admitted) {
    NoteLeftQueue(request->lease.id);
    waiters_.AwaitSlab(*request);
    if (!request->lazy_regions.empty()) leases_.Keep(*request);
  }
  return !admitted.empty();
}

Queue::Requests RoomRequests::AdmitSwap() {
  const Swap swap = FindSwap(context_, queue_.Line(), [this](const RoomRequest& request) {
    return request.lease.holder && !sessions_.at(request.lease.holder->session).expired;
  });
  Queue::Requests admitted;
  for (const auto& gangs : {swap.departures, swap.arrivals}) {
    for (const Queue::Requests& gang : gangs) {
      for (RoomRequest* request : gang) {
        Lease& lease = request->lease;
        lease.owes = !lease.departs;
        lease.quota = context_.policy.QuotaOf(context_.PoolOf(lease).spec().name, lease.tenant);
        admitted.push_back(request);
      }
      queue_.AdmitAnyway(gang.front()->lease.id);
    }
  }
  return admitted;
}

// A departure has ended. If it has left its chunks on the GPU, they cannot be promised any more.
void RoomRequests::BreakUnkeptPromises(PoolId id) {
  // Another departure may have yet to say what is leaving. Its own end brings us here again.
  const auto departs = [&](LeaseId promise) {
    return leases_.Find(promise).departs && leases_.Find(promise).parked_from == id;
  };
  for (const Pool& each : context_.pools) {
    if (std::ranges::any_of(each.promises(), departs)) return;
  }
  const Pool& pool = context_.pool(id);
  const std::vector<LeaseId> newest_first(pool.promises().rbegin(), pool.promises().rend());
  for (const LeaseId promise : newest_first) {
    const Lease& lease = leases_.Find(promise);
    const bool beyond_quota =
        lease.quota && pool.ChargedTo(lease.tenant) - pool.LeavingOf(lease.tenant) > *lease.quota;
    if (pool.WillHaveRoom(0, pool.LimitFor(lease)) && !beyond_quota) continue;
    leases_.Break(promise);
    std::vector<LeaseId> drawn;
    for (const auto& [other, request] : requests_) {
      if (request.drawn && request.source == promise) drawn.push_back(other);
    }
    for (const LeaseId request : drawn) Withdraw(request, BrokenPromise());
  }
}

// Returns whether it has ended a departure that nobody needs any more.
bool RoomRequests::AskLenders() {
  const auto lends = [](const Pool& pool) { return !pool.lazy().empty(); };
  if (asks_.empty() && departures_.empty() && std::ranges::none_of(context_.pools, lends))
    return false;
  asks_ = Apportion(context_.pools, queue_.shortfalls(), [this](const Lease& claim) {
    const auto keeps = [&](LeaseId id) { return requests_.at(id).Keeps(claim); };
    const auto found = std::ranges::find_if(followers_, keeps);
    return found == followers_.end() ? std::nullopt : std::optional(*found);
  });
  for (const LeaseId id : departures_) {
    const RoomRequest& request = requests_.at(id);
    const Departure departure = request.departure.value_or(Departure{});
    if (!departure.asked || asks_.contains({request.lease.holder.value().session, departure.gpu}))
      continue;
    Withdraw(id, Failure(Code::kUnavailable, "nobody is waiting for the room any more"));
    return true;
  }
  return false;
}

// A lender that finds no room on the host cannot leave, and its own next turn is behind the waiter
// that it is in the way of. So it goes first. If it cannot go on from there either, the waiter is
// refused in the end. Returns whether it has changed the line.
bool RoomRequests::LetStuckLenderGo() {
  for (const LeaseId id : followers_) {
    RoomRequest& request = requests_.at(id);
    const Lease& lease = request.lease;
    const auto lack = std::ranges::find(queue_.shortfalls(), lease.pool, &Shortfall::pool);
    if (lack == queue_.shortfalls().end() || std::ranges::count(lack->waiters, &request) > 0 ||
        !asks_.contains({lease.holder.value().session, lease.pool}) || queue_.Missing(id) > 0) {
      request.asked_since.reset();
      continue;
    }
    request.asked_since = request.asked_since.value_or(context_.now);
    if (context_.now < *request.asked_since + kTimeToLeave) continue;
    if (++request.times_stuck >= kMostStuck) {
      const Failure why(Code::kFailedPrecondition, "process ", lease.holder.value().pid,
                        " holds the room lazily, and can neither go on nor leave for the host.");
      const RoomRequest& waiter = *lack->waiters.front();
      request.times_stuck = 0;
      request.asked_since.reset();
      Withdraw(waiter.lease.id,
               CannotLease(context_, waiter, why.WithAdvice("Raise the host pool's limit.")));
      return true;
    }
    for (const RoomRequest* waiter : lack->waiters)
      requests_.at(waiter->lease.id).in_vain_until = context_.now + kTimeToTryAgain;
    for (RoomRequest* rank : queue_.GangOf(id)) rank->asked_since.reset();
    queue_.PutFirst(id);
    return true;
  }
  return false;
}

bool RoomRequests::Extend(LeaseId id) {
  if (!queue_.Contains(id) || queue_.Missing(id) > 0 || !queue_.IsDue(id)) return false;
  const Time left = context_.PoolOf(requests_.at(id).lease).last_left();
  if (left <= waiters_.all().at(id).since || left + kGrace <= context_.now) return false;
  // One that has named a timeout is held to it.
  if (requests_.at(id).patient) return false;
  waiters_.SetDeadline(id, left + kGrace);
  return true;
}

void RoomRequests::NoteLeftQueue(LeaseId id) {
  for (std::set<LeaseId>* ids : {&top_ups_, &departures_, &followers_}) ids->erase(id);
}

void RoomRequests::Schedule() {
  if (context_.now >= places_kept_until_) queue_.DropKeptPlaces();
  for (const PoolId pool : leases_.TakeDeparted()) BreakUnkeptPromises(pool);
  // A grant makes a holder, whose other requests may then pass.
  for (bool granted = true; granted || AskLenders() || LetStuckLenderGo();) {
    granted = AdmitAll();
    for (Pool& pool : context_.pools) {
      for (const Pool::Ready ready : pool.Schedule()) {
        waiters_.Remove(ready.lease);
        const bool recorded = recorded_places_.erase(ready.lease) != 0;
        const auto request = requests_.extract(ready.lease);
        RoomRequest& done = request.mapped();
        const bool merges = done.into != LeaseId{};
        if (merges || (done.lease.size == 0 && done.kept > 0)) {
          merges ? leases_.Merge(done) : leases_.AnswerWithNothing(done.lease);
          if (recorded) context_.effects.emplace_back(LeaseChanged{ready.lease});
        } else {
          leases_.Grant(std::move(done.lease), ready.slab);
        }
        granted |= !queue_.empty();
      }
    }
  }
  for (const LeaseId id : queue_.TakeChanges()) {
    if (queue_.Contains(id)) recorded_places_.insert(id);
    if (recorded_places_.contains(id)) context_.effects.emplace_back(LeaseChanged{id});
    if (!requests_.contains(id)) recorded_places_.erase(id);
  }
}

}  // namespace commpool::daemon
