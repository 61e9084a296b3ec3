// Which processes, sessions and ranks are using a pool, and since when.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// An index of the holds that are in use, which are all but those on draining leases.
class HolderIndex {
 public:
  // How a holder stands to a waiter, by the best of its leases.
  enum class Standing {
    kNone,     // It holds nothing, or only what skipped the line after the waiter came.
    kLater,    // It became a holder after the waiter came.
    kEarlier,  // It holds something that came before the waiter.
  };

  struct RankPlace {
    LeaseId place;
    bool skipped;
    int leases = 0;
  };

  void Add(const Lease& lease, const Holder& holder);
  void Remove(const Lease& lease, const Holder& holder);
  // Rises at each of those.
  std::uint64_t changes() const { return changes_; }

  bool ProcessHolds(const Holder& holder, PoolId pool) const;
  // Nullopt if the request's rank of its group holds nothing in the pool.
  std::optional<RankPlace> PlaceOfRank(const Lease& request) const;

  // A process stands as one, whichever of its sessions holds the leases. Only towards a waiter of
  // the same process does each session stand by itself, and one cannot pass its own waiter.
  Standing StandingOf(const Holder& holder, const Lease& waiter, LeaseId place) const;

 private:
  // A pid, or a negated session id.
  using Owner = std::int64_t;

  static Owner SessionOf(const Holder& holder);
  static Owner ProcessOf(const Holder& holder);
  std::optional<LeaseId> Earliest(Owner owner, PoolId pool, bool skipped) const;

  // By owner, pool, `skipped` and place. Each hold is here for its process and for its session.
  std::multiset<std::tuple<Owner, PoolId, bool, LeaseId>> holds_;
  // By session, pool, group id and rank.
  std::map<std::tuple<SessionId, PoolId, std::uint64_t, std::uint32_t>, RankPlace> ranks_;
  std::uint64_t changes_ = 0;
};

}  // namespace commpool::daemon
