// What all of the ledger's tables work with: the time, the rules, the pools, and the effects.
#pragma once

#include <cstdint>
#include <vector>

#include "daemon/ledger/policy.h"
#include "daemon/ledger/pool.h"
#include "daemon/ledger/tenants.h"

namespace commpool::daemon {

struct Context {
  Pool& pool(PoolId id) { return pools.at(Number(id)); }
  const Pool& pool(PoolId id) const { return pools.at(Number(id)); }
  Pool& PoolOf(const Lease& lease) { return pool(lease.pool); }
  const Pool& PoolOf(const Lease& lease) const { return pool(lease.pool); }
  LeaseId NewId() { return LeaseId{++last_lease}; }

  // Why the pool takes no request, if so. A cordoned one still serves those that hold something, so
  // that they can finish.
  std::optional<Failure> Shut(PoolId id, bool from_holder) const {
    const std::string& name = pool(id).spec().name;
    const PoolState state = policy.StateOf(name);
    if (state == PoolState::kOpen || (state == PoolState::kCordoned && from_holder))
      return std::nullopt;
    return Failure(Code::kUnavailable, "an operator is draining ", name, ".")
        .WithAdvice("`commpoolctl drain --undo` opens it again.");
  }

  Time now;
  std::uint64_t uptime = 0;  // The same instant, on the clock of Process::start_time.
  Duration lease_ttl{};
  Duration warm_for{};
  std::uint64_t last_lease = 0;
  Effects effects;
  std::vector<Pool> pools;
  Policy policy;
  Tenants tenants;
};

}  // namespace commpool::daemon
