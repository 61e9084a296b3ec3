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

  Time now;
  Duration lease_ttl{};
  Duration warm_for{};
  std::uint64_t last_lease = 0;
  Effects effects;
  std::vector<Pool> pools;
  Policy policy;
  Tenants tenants;
};

}  // namespace commpool::daemon
