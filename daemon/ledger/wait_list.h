// The requests that have not been answered, and when each must be.
#pragma once

#include <map>
#include <optional>

#include "daemon/ledger/context.h"
#include "daemon/ledger/deadlines.h"

namespace commpool::daemon {

// A request that waits for room or, if its size is 0 and it has a name, for that name.
struct Waiter {
  Lease request;
  Time since;
  Time until;
};

// Each open request has one deadline.
class WaitList {
 public:
  // How long a request that has its room may wait for the daemon's own creates and frees. Freeing
  // 100 GiB of host pages takes about 20 s.
  static constexpr std::chrono::seconds kSlabWorkLimit{45};

  explicit WaitList(Context& context) : context_(context) {}

  const std::map<LeaseId, Waiter>& all() const { return waiters_; }

  void Add(const Lease& request, Duration timeout) {
    waiters_.emplace(request.id, Waiter{request, context_.now, context_.now + timeout});
    context_.tenants.Add(request.tenant, Tenants::kWaiter);
    deadlines_.Set(request.id, context_.now + timeout);
  }

  // The request has its room. It is no waiter now, but still has a deadline.
  void AwaitSlab(const Lease& request) {
    Remove(request.id);
    deadlines_.Set(request.id, (request.drawn ? request.until : context_.now) + kSlabWorkLimit);
  }

  // Does nothing to a request that is not here.
  void Remove(LeaseId request) {
    deadlines_.Clear(request);
    if (const auto waiter = waiters_.extract(request)) {
      context_.tenants.Remove(waiter.mapped().request.tenant, Tenants::kWaiter);
    }
  }

  // A request whose deadline has passed. The caller must refuse it.
  std::optional<LeaseId> TakeDue() { return deadlines_.TakeDue(context_.now); }

 private:
  Context& context_;
  std::map<LeaseId, Waiter> waiters_;
  Deadlines<LeaseId> deadlines_;
};

}  // namespace commpool::daemon
