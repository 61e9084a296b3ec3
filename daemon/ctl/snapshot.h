// What `status` and `top` show.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "daemon/ctl/control_client.h"

namespace commpool::daemon::ctl {

// The leases of one kind that the same processes hold in a pool for one job, group and rank.
struct Holding {
  v1::Lease first;  // For what they have in common.
  std::size_t lease_count = 0;
  Bytes reserved = 0;
  std::optional<Bytes> live;                      // Only a group reports it.
  v1::LeaseState state = v1::LEASE_STATE_ACTIVE;  // The furthest from active that any is in.

  // The group's name, the buffer's, or "3 buffers".
  std::string Name() const;
};

// A process on one GPU.
struct GpuUser {
  std::string pool;
  std::string user;
  bool measured;  // Whether the driver says what it uses.
  v1::CardProcess process;
};

// Several calls make it, so its parts can be moments apart.
struct Snapshot {
  v1::Daemon daemon;
  v1::ListPoolsResponse pools;
  v1::ListCardsResponse cards;
  v1::ListLeasesResponse leases;
  v1::ListWaitersResponse waiters;
  v1::ListRegionsResponse regions;
  std::vector<v1::Lease> versions;  // Those of the leases that are versions.
  std::vector<GpuUser> users;       // Those of all the cards.
  std::vector<Holding> holdings;    // By pool, and then the largest first.
};

// Any user can take one. `pools` is as for PoolSelection, and the rest as for Control.
Snapshot TakeSnapshot(const std::filesystem::path& dir, const std::vector<std::string>& pools,
                      Duration timeout = std::chrono::seconds(10),
                      const std::stop_token& stop = {});

}  // namespace commpool::daemon::ctl
