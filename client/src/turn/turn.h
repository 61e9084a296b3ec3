// Everything that a job needs in order to run, taken in one wait and given up in one call.
#pragma once

#include <list>
#include <map>
#include <set>
#include <vector>

#include "client/src/group/group.h"
#include "client/src/region/region.h"

namespace commpool::client {

inline constexpr Bytes kWholePool = COMMPOOL_WHOLE_POOL;

struct TurnConfig {
  std::vector<std::shared_ptr<Region>> regions;
  std::vector<Group*> groups;  // The ranks meet as those of the first do.
  std::string job;
  PoolInfo extra_pool;
  Bytes extra = 0;
  Bytes size = 0;  // In place of `extra`: all that it has of that pool. It may be kWholePool.
  bool lazy = false;
  bool sole = false;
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
  void Resize(Bytes extra, Bytes size);

 private:
  class Call;
  using Regions = std::vector<const Region::Access*>;
  using Promises = std::map<std::string, Hold>;  // By pool.

  bool has_extra() const { return config_.extra > 0 || config_.size > 0; }
  Bytes BytesOfParts() const;
  Bytes ExtraBytes() const;
  // Returns false if the room that was promised did not come, and it can be asked for again.
  bool Arrive(Call& call, const Regions& regions, const std::vector<Group*>& groups,
              const Deadline& deadline, bool may_ask_again);
  // `sizes` is what is needed of each pool beside the regions. They are not used after
  // `before_wait`.
  Promises GetPromises(const Regions& regions, Group* leader, std::map<std::string, Bytes> sizes,
                       const Deadline& deadline, const std::function<void()>& before_wait);
  void Depart(Call& call, const std::vector<Group*>& groups, std::optional<bool> keep,
              const Deadline& deadline);
  void TakeBack(Call& call, const Regions& regions, const std::vector<Group*>& groups) noexcept;
  void GiveUpExtra();

  const std::shared_ptr<Session> session_;
  TurnConfig config_;
  std::set<std::string> pools_;
  Mutex mutex_;
  Gate gate_{"this turn", Gate::kNever};
  std::shared_ptr<SpareRoom> extra_;  // While the turn is held.
  bool ever_held_ = false;
  Bytes extra_taken_ = 0;
  Bytes whole_ = kWholePool;  // What the whole pool came to. No later size is taken to be more.
  // Once its regions have grown into the extra room: all that it then had of that pool.
  std::optional<Bytes> ceiling_;
};

}  // namespace commpool::client
