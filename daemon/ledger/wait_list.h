// The requests that have not been answered, and when each must be.
#pragma once

#include <map>
#include <optional>

#include "daemon/ledger/context.h"
#include "daemon/ledger/deadlines.h"
#include "daemon/ledger/requests.h"

namespace commpool::daemon {

// What is known of a request that waits, whether for room or for a name.
struct Waiter {
  LeaseId id;
  Holder holder;
  Name name;  // Its pool and tenant are set even if it has no text.
  Time until;
  std::optional<Kind> kind;  // This and the next three are of a request for room.
  Bytes size = 0;
  GroupLabel group;
  std::int32_t priority = 0;
  Time since;
};

// Each open request has one deadline.
class WaitList {
 public:
  // How long a request that has its room may wait for the daemon's own creates and frees. Freeing
  // 100 GiB of host pages takes about 20 s.
  static constexpr std::chrono::seconds kSlabWorkLimit{45};

  explicit WaitList(Context& context) : context_(context) {}

  const std::map<LeaseId, Waiter>& all() const { return waiters_; }

  void Add(Waiter waiter) {
    waiter.since = context_.now;
    context_.tenants.Add(waiter.name.tenant, Tenants::kWaiter);
    deadlines_.Set(waiter.id, waiter.until);
    waiters_.emplace(waiter.id, std::move(waiter));
  }

  // The request has its room. It is no waiter now, but still has a deadline.
  void AwaitSlab(const RoomRequest& request) {
    Remove(request.lease.id);
    deadlines_.Set(request.lease.id,
                   (request.drawn ? request.until : context_.now) + kSlabWorkLimit);
  }

  void SetDeadline(LeaseId request, Time until) { deadlines_.Set(request, until); }

  // Does nothing to a request that is not here.
  void Remove(LeaseId request) {
    deadlines_.Clear(request);
    if (const auto waiter = waiters_.extract(request)) {
      context_.tenants.Remove(waiter.mapped().name.tenant, Tenants::kWaiter);
    }
  }

  // A request whose deadline has passed. The caller must refuse it, or set another.
  std::optional<LeaseId> TakeDue() { return deadlines_.TakeDue(context_.now); }

 private:
  Context& context_;
  std::map<LeaseId, Waiter> waiters_;
  Deadlines<LeaseId> deadlines_;
};

}  // namespace commpool::daemon
