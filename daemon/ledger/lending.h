// The room in lazy claims, which their holders give up when they are asked.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/ledger/pool.h"

namespace commpool::daemon {

// What can be asked for in the pool: of one tenant, unless that is empty. A holder that has gone
// silent is not asked.
Bytes Lendable(const Pool& pool, const std::string& tenant);

// What a waiter lacks, beyond the room that is leaving already.
struct Shortfall {
  PoolId pool;
  std::string tenant;
  Bytes of_pool = 0;
  Bytes of_quota = 0;                       // Only its own tenant's claims can make this up.
  std::vector<const RoomRequest*> waiters;  // Their own claims are not asked for.
};

// How many bytes each session is to give up of each pool.
using Asks = std::map<std::pair<SessionId, PoolId>, Bytes>;

// Asks for all of each lazy claim that has been revoked, and for no more than the shortfalls of the
// rest. Those go first whose turn is furthest off: `place_of` gives the place in the line of the
// request that a claim is kept for, if there is one.
Asks Apportion(const std::vector<Pool>& pools, const std::vector<Shortfall>& shortfalls,
               const std::function<std::optional<LeaseId>(const Lease&)>& place_of);

// ". Pid 4121 holds 2.0 GiB lazily, but does not answer...", or nothing.
std::string DescribeSilentLenders(const Pool& pool);

}  // namespace commpool::daemon
