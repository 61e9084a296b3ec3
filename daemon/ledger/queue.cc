#include "daemon/ledger/queue.h"

#include <algorithm>
#include <utility>

namespace commpool::daemon {

std::map<Queue::Place, Queue::Need> Queue::Needs(const Requests& requests) {
  std::map<Place, Need> needs;
  std::map<PoolId, Bytes> by_pool;
  for (const Lease* request : requests) {
    needs[{request->pool, request->tenant}].of_tenant += request->size;
    by_pool[request->pool] += request->size;
  }
  for (auto& [place, need] : needs) need.of_pool = by_pool[place.first];
  return needs;
}

Obstacle Queue::Fit(PoolId pool_id, const std::string& tenant, Need need) const {
  if (need.of_tenant == 0) return Obstacle::kNone;
  const Pool& pool = pools_[Number(pool_id)];
  const std::optional<Bytes> quota = policy_.QuotaOf(pool.spec().name, tenant);
  if (quota && pool.holdings().Of(tenant) + need.of_tenant > *quota) return Obstacle::kQuota;
  return pool.HasRoom(need.of_pool) ? Obstacle::kNone : Obstacle::kRoom;
}

void Queue::Add(const Lease& request, Party party, bool passes) {
  const PartyKey key{request.group.id, party.ticket};
  Entry alone{.size = 1};
  Entry& entry =
      party.size > 1 ? gathering_.try_emplace(key, Entry{key, party.size}).first->second : alone;
  entry.members.push_back(&request);
  entry.passes &= passes;
  entry_of_[request.id] = &entry;
  if (entry.members.size() < entry.size) return;

  entry.turn = ++last_turn_;
  Entry& placed = line_.emplace(last_turn_, std::move(entry)).first->second;
  if (party.size > 1) gathering_.erase(key);
  for (const Lease* member : placed.members) entry_of_[member->id] = &placed;
}

Queue::Requests Queue::Remove(LeaseId request) {
  Entry& entry = *entry_of_.at(request);
  if (entry.turn == 0) {
    const auto member = std::ranges::find(entry.members, request, &Lease::id);
    Requests removed = {*member};
    entry.members.erase(member);
    entry_of_.erase(request);
    if (entry.members.empty()) gathering_.erase(PartyKey(entry.key));
    return removed;
  }
  stale_ = true;
  Requests removed = std::move(line_.extract(entry.turn).mapped().members);
  for (const Lease* member : removed) entry_of_.erase(member->id);
  return removed;
}

Queue::Requests Queue::Admit() {
  Requests admitted;
  if (line_.empty()) return admitted;
  do {
    const std::uint64_t changes = PoolChanges();
    if (std::exchange(stale_, false) || pool_changes_ != changes) {
      walked_to_ = 0;
      blocked_pools_.clear();
      blocked_tenants_.clear();
    }
    pool_changes_ = changes;
    for (auto next = line_.upper_bound(walked_to_); next != line_.end();) {
      Entry& entry = (next++)->second;
      if (!MayEnter(entry)) continue;
      for (const Lease* member : Remove(entry.members.front()->id)) {
        pools_[Number(member->pool)].Admit(*member);
        admitted.push_back(member);
      }
    }
    walked_to_ = last_turn_;
    // An admission may have put an earlier waiter over its quota, and so out of others' way.
  } while (stale_);
  return admitted;
}

Obstacle Queue::ObstacleOf(const Lease& request) const {
  const Entry& entry = *entry_of_.at(request.id);
  const auto found = entry.obstacles.find({request.pool, request.tenant});
  return found == entry.obstacles.end() ? Obstacle::kPeers : found->second;
}

std::uint32_t Queue::Missing(LeaseId request) const {
  const Entry& entry = *entry_of_.at(request);
  return entry.size - entry.members.size();
}

// If it may not, notes why, and whom it holds up.
bool Queue::MayEnter(Entry& entry) {
  const std::map<Place, Need> needs = Needs(entry.members);
  entry.obstacles.clear();
  bool own_affair = false;
  for (const auto& [place, need] : needs) {
    const bool behind_own = !entry.passes && blocked_tenants_.contains(place);
    const bool behind = behind_own || (!entry.passes && blocked_pools_.contains(place.first));
    Obstacle obstacle = Fit(place.first, place.second, need);
    own_affair |= behind_own || obstacle == Obstacle::kQuota;
    if (obstacle == Obstacle::kNone && behind) obstacle = Obstacle::kTurn;
    if (obstacle != Obstacle::kNone) entry.obstacles.emplace(place, obstacle);
  }
  if (entry.obstacles.empty()) return true;
  for (const auto& [place, need] : needs) {
    if (own_affair) {
      blocked_tenants_.insert(place);
    } else {
      blocked_pools_.insert(place.first);
    }
  }
  return false;
}

std::uint64_t Queue::PoolChanges() const {
  std::uint64_t changes = 0;
  for (const Pool& pool : pools_) changes += pool.changes();
  return changes;
}

}  // namespace commpool::daemon
