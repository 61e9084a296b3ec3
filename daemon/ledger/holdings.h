// Who holds a pool's bytes, for the error of a request that finds no room.
#pragma once

#include <map>
#include <string>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// Running totals, so that a refusal need not walk every lease.
class Holdings {
 public:
  // A lease must be removed before it starts to drain, and added again after.
  void Add(const Lease& lease);
  void Remove(const Lease& lease);

  // The largest few: "job rollout (pid 4121, 6.0 GiB), then group dp (pid 4130, 1.1 GiB)".
  std::string Describe() const;

 private:
  struct Owner {
    enum class Kind { kJob, kGroup, kLease, kTenant };

    static Owner Of(const Lease& lease);
    std::string Describe(Bytes bytes) const;
    auto operator<=>(const Owner&) const = default;

    int pid;
    bool draining;
    Kind kind;
    std::string name;
  };

  std::map<Owner, Bytes> totals_;
};

}  // namespace commpool::daemon
