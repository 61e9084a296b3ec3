// Draining. NCCL maps a registered slab into its holder's peers, so the slab's memory lives, and
// may be written to, until they let go: its holder's death alone frees nothing.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// Knows which ranks of each group hold registered slabs. A group spans pools, since its ranks are
// on different GPUs, but never tenants.
class Drains {
 public:
  // The holder of `lease` has registered it for the first time.
  void Registered(const Lease& lease);

  struct Outcome {
    bool drains = false;           // The lease must stay charged; a later call returns it.
    std::vector<LeaseId> drained;  // Draining leases that nobody can write to any more.
  };

  // The holder of `lease`, which is registered, has let go of it or died.
  Outcome DropHold(const Lease& lease, bool clean);

 private:
  using Rank = std::pair<SessionId, std::uint32_t>;

  struct Group {
    std::map<Rank, int> registered;  // How many slabs each rank holds; never zero.
    std::map<Rank, std::vector<LeaseId>> draining;
  };

  std::map<std::pair<std::string, std::uint64_t>, Group> groups_;  // By tenant and group id.
};

}  // namespace commpool::daemon
