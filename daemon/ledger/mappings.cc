#include "daemon/ledger/mappings.h"

#include <algorithm>

namespace commpool::daemon {

void Mappings::Add(SlabId slab, const Lease& lease, Holder holder) {
  const auto [session, pid] = holder;
  slabs_.try_emplace(slab, Slab{lease.tenant, lease.size}).first->second.pids[session] = pid;
  by_session_.emplace(session, slab);
}

bool Mappings::Remove(SlabId slab, SessionId session, Time now) {
  if (by_session_.erase({session, slab}) == 0) return false;
  if (unwanted_.contains(slab)) last_answer_ = now;
  std::map<SessionId, int>& pids = slabs_.at(slab).pids;
  pids.erase(session);
  if (!pids.empty()) return false;
  slabs_.erase(slab);
  unwanted_.erase(slab);
  return true;
}

std::vector<SlabId> Mappings::Of(SessionId session) const {
  std::vector<SlabId> slabs;
  for (auto it = by_session_.lower_bound({session, SlabId{}});
       it != by_session_.end() && it->first == session; ++it) {
    slabs.push_back(it->second);
  }
  return slabs;
}

std::vector<SlabId> Mappings::UnwantedOf(SessionId session) const {
  std::vector<SlabId> slabs = Of(session);
  std::erase_if(slabs, [&](SlabId slab) { return !unwanted_.contains(slab); });
  return slabs;
}

Mappings::Stalled Mappings::FindStalled(Time now, const std::string& tenant) const {
  Stalled stalled;
  for (const auto& [id, since] : unwanted_) {
    const Slab& slab = slabs_.at(id);
    if (now < std::max(since, last_answer_) + kAnswerLimit) continue;
    if (!tenant.empty() && slab.tenant != tenant) continue;
    stalled.bytes += slab.size;
    stalled.pid = slab.pids.begin()->second;
  }
  return stalled;
}

}  // namespace commpool::daemon
