// Who waits for room, and who is served next.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/ledger/holder_index.h"
#include "daemon/ledger/lending.h"
#include "daemon/ledger/policy.h"
#include "daemon/ledger/pool.h"
#include "daemon/ledger/requests.h"

namespace commpool::daemon {

// One line for all pools, since a gang spans several. A gang joins it when its last rank has
// asked, and is admitted whole. The rule is first come, first served, with backfill:
//
// - Those who pass the first in line may together hold only what it does not need.
// - A holder that came before it may finish its work, whatever that takes of the free room.
// - Either lasts only while the first in line would have to wait anyway. So nobody starves.
//
// One that its tenant's quota stops is first in line for that tenant alone, under the same rule.
// A higher priority goes earlier in the line, and changes nothing else. Room that is held lazily
// stands in nobody's way: a waiter that lacks only that has a shortfall, and is admitted once its
// holders have given it up. One that would not fit on its card even if every lease ended is shut
// out, and keeps nobody waiting: those behind it may be the very processes that it waits for. The
// same goes for a sole request while another has its turn. The queue keeps a pointer to each
// request in it.
class Queue {
 public:
  using Requests = std::vector<RoomRequest*>;
  // Those who wait for the name that a request would make. It passes wherever they could.
  using Readers = std::function<std::vector<Holder>(const Lease&)>;

  // The first three must outlive the queue.
  Queue(std::vector<Pool>& pools, const Policy& policy, const HolderIndex& holders, Readers readers)
      : pools_(pools), policy_(policy), holders_(holders), readers_(std::move(readers)) {}

  // What a gang needs of one pool for one tenant. Its ranks can be of several, as in a job that
  // has a pod for each GPU.
  struct Need {
    bool WaitsForSole(const Pool& in) const { return sole && in.has_sole(); }

    PoolId pool;
    std::string tenant;
    Bytes of_pool = 0;
    Bytes of_tenant = 0;
    bool gradual = false;  // Room that is leaving will do.
    Bytes kept = 0;        // What it has of the pool in lazy claims.
    bool sole = false;
    Obstacle obstacle = Obstacle::kNone;
    std::vector<int> pids;  // Of all the gang's ranks.
  };
  static std::vector<Need> Needs(const Requests& requests);

  // kRoom or kQuota if that is in the way, whoever is waiting.
  Obstacle Fit(const Need& need) const;

  void Add(RoomRequest& request, Gang gang);
  // Removes a request and, once its gang is whole, the rest of that. Returns them all.
  Requests Remove(LeaseId request);

  // Puts a waiter of an earlier daemon back. It holds its place as before but is never admitted.
  // The same request from the same process takes the place over.
  void KeepPlace(RoomRequest waiter);
  // Gives up every place that is still kept.
  void DropKeptPlaces();
  const std::map<LeaseId, RoomRequest>& kept() const { return kept_; }
  // The ids that have joined the line, or left kept(), since the last call.
  std::vector<LeaseId> TakeChanges() { return std::exchange(changed_, {}); }

  // Call it when a limit, a quota or a request's readers have changed.
  void Reconsider() { stale_ = true; }
  // Admits to their pools the requests that may go now, and returns them.
  Requests Admit();
  // Admits the request's gang, whether or not it fits, and returns it.
  Requests AdmitAnyway(LeaseId request);
  // Moves the request's gang ahead of all others, whatever their priorities.
  void PutFirst(LeaseId request);
  // Call it when the size of the request has changed.
  void Resize(LeaseId request);

  // These are as of the last Admit(). There is at most one for each pool.
  const std::vector<Shortfall>& shortfalls() const { return shortfalls_; }
  // Whether it waits only for room that is leaving or is held lazily. REQUIRES: Contains(request).
  bool IsDue(LeaseId request) const { return entry_of_.at(request)->due; }
  bool IsShutOut(LeaseId request) const { return IsShutOut(*entry_of_.at(request)); }
  // The last of some requests that each wait for the unleased memory of the others' processes.
  const RoomRequest* FindDeadlock() const;
  // The gangs that can be admitted, in order.
  std::vector<Requests> Line() const;

  bool empty() const { return line_.empty(); }
  // Whether the request is sure to come before all who wait in its pool.
  bool IsAheadOfAll(const RoomRequest& request) const;
  // Those of the first gang in line that has a request in the pool. Empty if there is none.
  Requests FirstIn(PoolId pool) const;
  bool Contains(LeaseId request) const { return entry_of_.contains(request); }
  // These four require that it does. The obstacle is as of the last Admit().
  Obstacle ObstacleOf(const Lease& request) const;
  const Requests& GangOf(LeaseId request) const { return entry_of_.at(request)->members; }
  std::uint32_t Missing(LeaseId request) const;
  LeaseId PlaceOf(LeaseId request) const { return entry_of_.at(request)->place; }

 private:
  using GangKey = std::pair<std::uint64_t, std::uint64_t>;  // The group's id, and the ticket.
  // A pool and a tenant, or an empty one for all of them.
  using Lane = std::pair<PoolId, std::string>;
  using Position = std::pair<std::int64_t, LeaseId>;  // The priority, negated, and the place.

  static constexpr Position kBeforeAll{INT64_MIN, LeaseId{}};

  struct Entry {
    Position position() const { return {-(ahead << 32) - priority, place}; }

    GangKey key;
    std::uint32_t size;
    Requests members;
    LeaseId place{};  // 0 until it is whole.
    std::int32_t priority = 0;
    std::int64_t ahead = 0;  // Higher for each that has been put first.
    bool kept = false;
    bool due = false;
    std::vector<Need> needs;
  };

  // The first in line in a lane, and what decides who may pass it.
  struct First {
    struct Room {
      Bytes free = 0;                  // Beside its need, now.
      Bytes spare = 0;                 // Beside its need and what those who came after it hold.
      bool waits_for_earlier = false;  // It would wait even if nobody had passed it.
      bool waits_for_holders = false;  // It would wait even if no holder had skipped it.
    };

    const Entry* entry;
    std::optional<Room> room;  // Worked out when it is first needed.
  };

  enum class Pass { kYes, kBySkipping, kNo };

  Bytes LimitOf(const Need& need) const;
  Bytes LeastRoom(const Need& need) const;
  bool IsShutOut(const Entry& entry) const;
  void Join(Entry entry);
  const RoomRequest* FindKeptPlace(const Requests& members) const;
  LeaseId PlaceAsHolder(const Entry& entry) const;
  Requests Admit(Entry& entry, Pass pass);
  std::optional<Shortfall> ShortfallOf(const Entry& entry, const Need& need) const;
  Pass Judge(Entry& entry);
  Pass MayPass(const Entry& entry, const Need& need, const Lane& lane, First& first) const;
  First::Room RoomAround(const Entry& first, const Lane& lane) const;
  HolderIndex::Standing StandingOf(const RoomRequest& request, const Entry& first) const;
  std::pair<std::uint64_t, Bytes> Changes() const;

  std::vector<Pool>& pools_;
  const Policy& policy_;
  const HolderIndex& holders_;
  const Readers readers_;
  std::map<GangKey, Entry> gathering_;
  std::map<Position, Entry> line_;
  std::unordered_map<LeaseId, Entry*> entry_of_;
  std::map<LeaseId, RoomRequest> kept_;
  std::vector<LeaseId> changed_;
  std::int64_t put_first_ = 0;

  // What the walk along the line has found so far. It starts again only after a change, so that
  // joining a long line costs no more than joining a short one.
  Position walked_to_ = kBeforeAll;
  std::map<Lane, First> firsts_;
  std::vector<Shortfall> shortfalls_;
  std::pair<std::uint64_t, Bytes> changes_seen_;
  bool stale_ = false;
};

}  // namespace commpool::daemon
