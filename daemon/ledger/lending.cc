#include "daemon/ledger/lending.h"

#include <algorithm>

namespace commpool::daemon {
namespace {

Bytes Lendable(const Lease& claim) {
  return claim.state == LeaseState::kExpired ? 0 : claim.size - claim.leaving;
}

}  // namespace

Bytes Lendable(const Pool& pool, const std::string& tenant) {
  Bytes total = 0;
  for (const auto& [id, claim] : pool.lazy()) {
    if (tenant.empty() || claim->tenant == tenant) total += Lendable(*claim);
  }
  return total;
}

Asks Apportion(const std::vector<Pool>& pools, const std::vector<Shortfall>& shortfalls,
               const std::function<std::optional<LeaseId>(const Lease&)>& place_of) {
  std::map<const Lease*, Bytes> asked;
  for (const Pool& pool : pools) {
    for (const auto& [id, claim] : pool.lazy()) {
      if (claim->state == LeaseState::kRevoked) asked[claim] = Lendable(*claim);
    }
  }
  for (const Shortfall& shortfall : shortfalls) {
    std::vector<const Lease*> claims;
    for (const auto& [id, claim] : pools[Number(shortfall.pool)].lazy()) {
      const auto keeps = [&own = *claim](const RoomRequest* each) { return each->Keeps(own); };
      if (std::ranges::none_of(shortfall.waiters, keeps)) claims.push_back(claim);
    }
    // One that is not in the line will join it at the end, and the latest to run does so last.
    std::ranges::stable_sort(claims, std::greater(), [&](const Lease* claim) {
      const std::optional<LeaseId> place = place_of(*claim);
      return std::pair(!place, place.value_or(claim->place));
    });
    Bytes found = 0;
    const auto make_up = [&](Bytes lacking, const std::string& tenant) {
      for (const Lease* claim : claims) {
        if (found >= lacking || (!tenant.empty() && claim->tenant != tenant)) continue;
        const Bytes more = std::min(lacking - found, Lendable(*claim) - asked[claim]);
        asked[claim] += more;
        found += more;
      }
    };
    make_up(shortfall.of_quota, shortfall.tenant);
    make_up(shortfall.of_pool, "");
  }
  Asks asks;
  for (const auto& [claim, bytes] : asked) {
    if (bytes > 0) asks[{claim->holds.front().session, claim->pool}] += bytes;
  }
  return asks;
}

std::string DescribeSilentLenders(const Pool& pool) {
  const auto silent = std::ranges::find(pool.lazy(), LeaseState::kExpired,
                                        [](const auto& entry) { return entry.second->state; });
  if (silent == pool.lazy().end()) return "";
  const Lease& claim = *silent->second;
  return Cat(". Process ", claim.holds.front().pid, " holds ", FormatBytes(claim.size),
             " lazily, but does not answer: see whether it is stopped");
}

}  // namespace commpool::daemon
