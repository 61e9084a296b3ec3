#include "daemon/ledger/drains.h"

namespace commpool::daemon {

void Drains::Registered(const Lease& lease) {
  ++groups_[{lease.tenant, lease.group.id}].registered[{lease.holder->session, lease.group.rank}];
}

Drains::Outcome Drains::DropHold(const Lease& lease, bool clean) {
  const auto entry = groups_.find({lease.tenant, lease.group.id});
  auto& [registered, draining] = entry->second;
  const Rank rank{lease.holder->session, lease.group.rank};
  if (--registered.at(rank) == 0) registered.erase(rank);

  Outcome outcome;
  outcome.drains = !clean && registered.size() > registered.count(rank);
  if (outcome.drains) draining[rank].push_back(lease.id);

  if (registered.empty()) {
    for (const auto& [former_holder, leases] : draining) {
      outcome.drained.insert(outcome.drained.end(), leases.begin(), leases.end());
    }
    groups_.erase(entry);
  } else if (registered.size() == 1) {
    // A rank does not keep its own slabs draining.
    if (auto own = draining.extract(registered.begin()->first)) {
      outcome.drained = std::move(own.mapped());
    }
  }
  return outcome;
}

}  // namespace commpool::daemon
