// Everything that a job needs in order to run, taken in one wait and given up in one call.
#pragma once

#include <list>
#include <map>
#include <set>
#include <vector>

#include "client/src/group/group.h"
#include "client/src/region/region.h"

namespace commpool::client {

struct TurnConfig {
  std::vector<std::shared_ptr<Region>> regions;
  std::vector<Group*> groups;  // The ranks meet as those of the first do.
  std::string job;
  PoolInfo extra_pool;
  Bytes extra = 0;
  std::int32_t priority = 0;
};

// The methods are documented in commpool.h. A region alone is suspended and resumed as a turn with
// no other part.
//
// A take first gets a promise of all its room, which the daemon gives as soon as the holders have
// said that they are leaving. Each part then draws on that promise as the room comes free.
class Turn : public Resource {
 public:
  enum class Ranks { kTogether, kAlone };

  // REQUIRES: `session` has opened the pools of the parts.
  Turn(std::shared_ptr<Session> session, TurnConfig config);

  void Take(Seconds timeout);
  void Release(Ranks ranks, std::optional<bool> keep, Seconds timeout);
  bool IsWanted() const;

 private:
  class Call;
  using Regions = std::vector<const Region::Access*>;
  using Promises = std::map<std::string, Hold>;  // By pool.

  // `sizes` is what is needed of each pool beside the regions. They are not used after
  // `before_wait`.
  Promises GetPromises(const Regions& regions, Group* leader, std::map<std::string, Bytes> sizes,
                       const Deadline& deadline, const std::function<void()>& before_wait);
  void TakeBack(const Regions& regions) noexcept;

  const std::shared_ptr<Session> session_;
  const TurnConfig config_;
  std::set<std::string> pools_;
  Mutex mutex_;
  Gate gate_{"this turn", Gate::kNever};
  std::shared_ptr<const Hold> extra_;  // While the turn is held.
};

}  // namespace commpool::client
