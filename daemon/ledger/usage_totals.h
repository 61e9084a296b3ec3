// Who holds a pool's bytes, for quotas and for the error of a request that finds no room.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// Running totals, so that a refusal need not walk every lease.
class UsageTotals {
 public:
  // It keeps a pointer to the lease. Remove one before changing its size or state, and add it
  // again.
  void Add(const Lease& lease);
  void Remove(const Lease& lease);
  // A lease that was added is now at this address.
  void NoteMoved(const Lease& lease);

  Bytes Of(const std::string& tenant) const;
  // Named leases are no process's.
  Bytes OfProcess(int pid) const;

  struct Later {
    Bytes all = 0;
    Bytes skipped = 0;  // Part of `all`.
  };
  // What is held by those who came after `place`. Only what `tenant` holds, unless that is empty.
  Later After(LeaseId place, const std::string& tenant) const;

  // The granted versions of a name, drafts too, oldest first. It walks every lease.
  std::vector<const Lease*> VersionsOf(const Name& name) const;

  // The largest few: "job rollout (pid 4121, 6.0 GiB), then group dp (pid 4130, 1.1 GiB)". Only
  // those of `tenant`, unless that is empty.
  std::string Describe(const std::string& tenant) const;

 private:
  struct Owner {
    enum class By { kJob, kGroup, kRegion, kName, kClaim, kTenant };

    static Owner Of(const Lease& lease);
    std::string Describe(Bytes bytes) const;
    auto operator<=>(const Owner&) const = default;

    int pid;
    bool draining;
    By by;
    std::string name;
    std::string tenant;
  };

  std::map<Owner, Bytes> by_owner_;
  std::unordered_map<std::string, Bytes> by_tenant_;
  std::map<std::pair<LeaseId, LeaseId>, const Lease*> by_place_;  // And then by id.
};

}  // namespace commpool::daemon
