#include "daemon/metrics/snapshot.h"

namespace commpool::daemon {

MetricsSnapshot TakeSnapshot(const Engine& engine, const ReloadHealth& reloads) {
  const Ledger& ledger = engine.ledger();
  MetricsSnapshot snapshot{.sessions = ledger.sessions().size(),
                           .limits = ledger.limits(),
                           .counters = engine.counters(),
                           .recorded = engine.recorded(),
                           .reloads = reloads,
                           .start_time = engine.start_time()};
  for (const Pool& pool : ledger.pools()) {
    snapshot.pools.push_back(
        {pool.spec(), pool.usage(), ledger.policy().StateOf(pool.spec().name)});
  }
  for (const auto& [id, lease] : ledger.leases()) {
    MetricsSnapshot::OfPool& pool = snapshot.pools.at(Number(lease.pool));
    if (lease.kind != Kind::kPromise) pool.bytes.at(IndexOf(lease.state)) += lease.size;
    ++pool.leases.at(IndexOf(lease.kind)).at(IndexOf(lease.state));
  }
  for (const auto& [id, waiter] : ledger.waiters()) {
    MetricsSnapshot::OfPool& pool = snapshot.pools.at(Number(waiter.name.pool));
    const std::size_t reason = IndexOf(std::max(ledger.ObstacleOf(waiter), Obstacle::kRoom));
    ++pool.waiters.at(reason);
    pool.oldest_wait.at(reason) =
        std::max(pool.oldest_wait.at(reason), ledger.now() - waiter.since);
  }
  for (const auto& [id, session] : ledger.sessions()) {
    for (const RegionUse& region : session.regions) {
      MetricsSnapshot::OfPool& pool = snapshot.pools.at(Number(region.pool));
      ++(region.suspended ? pool.suspended_regions : pool.resident_regions);
    }
  }
  return snapshot;
}

}  // namespace commpool::daemon
