// Who waits for room, and whose turn it is.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/policy.h"
#include "daemon/ledger/pool.h"

namespace commpool::daemon {

// The ranks of one group that ask this daemon together.
struct Party {
  std::uint32_t size = 1;
  std::uint64_t ticket = 0;
};

// One line for all pools, since a party spans several. First come, first served, so that a large
// request is never starved; but one that its tenant's quota stops holds up only that tenant.
//
// A party joins the line when its last rank has asked, and is admitted whole. So the first in line
// waits only for leases, and never for a waiter. The queue keeps a pointer to each request in it.
class Queue {
 public:
  using Requests = std::vector<const Lease*>;

  // Both must outlive the queue.
  Queue(std::vector<Pool>& pools, const Policy& policy) : pools_(pools), policy_(policy) {}

  // What a party needs of one pool for one tenant. Its ranks can be of several, as in a job that
  // has a pod for each GPU.
  struct Need {
    Bytes of_pool = 0;
    Bytes of_tenant = 0;
  };
  using Place = std::pair<PoolId, std::string>;
  static std::map<Place, Need> Needs(const Requests& requests);

  // kRoom or kQuota if that is in the way, whoever is waiting.
  Obstacle Fit(PoolId pool, const std::string& tenant, Need need) const;

  // One that `passes` waits for room, but not for its turn.
  void Add(const Lease& request, Party party, bool passes);
  // Removes a request and, once its party is whole, the rest of that. Returns them all.
  Requests Remove(LeaseId request);

  // Call it when a limit or a quota has changed.
  void Reconsider() { stale_ = true; }
  // Admits to their pools the requests whose turn it is, and returns them.
  Requests Admit();

  bool empty() const { return entry_of_.empty(); }
  bool Contains(LeaseId request) const { return entry_of_.contains(request); }
  // These three require that it does. The obstacle is as of the last Admit().
  Obstacle ObstacleOf(const Lease& request) const;
  const Requests& PartyOf(LeaseId request) const { return entry_of_.at(request)->members; }
  std::uint32_t Missing(LeaseId request) const;

 private:
  using PartyKey = std::pair<std::uint64_t, std::uint64_t>;  // The group's id, and the ticket.

  struct Entry {
    PartyKey key;
    std::uint32_t size;
    Requests members;
    bool passes = true;
    std::uint64_t turn = 0;  // 0 until it is whole.
    std::map<Place, Obstacle> obstacles;
  };

  bool MayEnter(Entry& entry);
  std::uint64_t PoolChanges() const;

  std::vector<Pool>& pools_;
  const Policy& policy_;
  std::map<PartyKey, Entry> gathering_;
  std::map<std::uint64_t, Entry> line_;  // By turn.
  std::unordered_map<LeaseId, Entry*> entry_of_;
  std::uint64_t last_turn_ = 0;

  // What the walk along the line has found so far. It starts again only after a change, so that
  // joining a long line costs no more than joining a short one.
  std::uint64_t walked_to_ = 0;
  std::set<PoolId> blocked_pools_;
  std::set<Place> blocked_tenants_;
  std::uint64_t pool_changes_ = 0;
  bool stale_ = false;
};

}  // namespace commpool::daemon
