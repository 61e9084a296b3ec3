// What a new daemon needs of the last one's ledger.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "daemon/ledger/lease.h"
#include "daemon/ledger/policy.h"

namespace commpool::daemon {

struct SavedHold {
  Process process;
  std::uint32_t count = 1;
  bool first = false;  // The lease was granted to this session.
};

// The ids of pools, slabs and sessions in `lease` mean nothing to another ledger.
struct SavedLease {
  Lease lease;
  std::string pool;
  std::vector<SavedHold> holds;
  std::uint64_t inode = 0;  // Of its slab, for the daemon to know it again. The ledger ignores it.
  std::int32_t priority = 0;  // Of a request in the line.
};

struct Accounts {
  std::uint64_t last_lease = 0;
  Rules rules;
  std::map<LeaseId, SavedLease> leases;
  std::map<LeaseId, SavedLease> line;  // Requests that had a place in it. They have no holds.
};

}  // namespace commpool::daemon
