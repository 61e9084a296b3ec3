// One device's budget, and the way of a request through it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "daemon/ledger/card.h"
#include "daemon/ledger/mappings.h"
#include "daemon/ledger/requests.h"
#include "daemon/ledger/usage_totals.h"
#include "daemon/ledger/warm_slabs.h"

namespace commpool::daemon {

struct PoolSpec {
  std::string name;
  Bytes limit;
  Bytes granularity;
  bool is_gpu = false;
  std::string description;
};

struct PoolUsage {
  Bytes leased;    // Charged to leases in any state, and to slabs that are being created.
  Bytes draining;  // Part of `leased`.
  Bytes claimed;   // Part of `leased`.
  Bytes idle;      // Warm, or being freed.
  std::size_t leases;
  Bytes parked;  // Part of `leased`.
};

// Keeps leased plus idle bytes within the limit at every instant. A slab is charged from before its
// creation starts until after its destruction ends, so a request passes through these stages:
//
//   admitted   the room is promised to it, but idle slabs are still in the way.
//   creating   it is charged, and its slab is being made.
//   ready      it has a slab. Schedule() returns it.
//
// A promise is not charged, and is ready at once. Its room is kept from everyone else, although it
// may still be in leases that are leaving. A request that draws on it stays admitted until they
// have given up enough.
//
// The pool keeps a pointer to a request until it is ready, has failed or is withdrawn.
class Pool {
 public:
  // Each warm slab costs the daemon an fd, however small it is. Parked chunks' are not small.
  static constexpr std::size_t kMaxWarmSlabs = 1024;
  // After this, nothing waits for a free that it could do without.
  static constexpr std::chrono::seconds kSlowFree{1};

  // Appends what it wants done to `effects`, which must outlive it.
  Pool(PoolId id, PoolSpec spec, Effects& effects);

  PoolId id() const { return id_; }
  const PoolSpec& spec() const { return spec_; }
  PoolUsage usage() const;
  const UsageTotals& totals() const { return totals_; }
  // Rises whenever what is held does.
  std::uint64_t changes() const { return changes_; }

  // Below what is held, it takes nothing away, and nothing is admitted until enough has ended.
  void SetLimit(Bytes limit) { spec_.limit = limit; }

  const Card& card() const { return card_; }
  // Like a lower limit, it takes nothing away.
  void SetCard(Card card);
  // The limit or, if that is less, what the card has beside other processes' unleased memory.
  Bytes LimitFor(std::span<const int> pids) const;
  Bytes LimitFor(const Lease& lease) const;

  // Whether `size` fits beside the leases, once idle slabs have given way.
  bool HasRoom(Bytes size, Bytes limit) const { return held() + size <= limit; }
  // The same, once the leases that are leaving have gone too.
  bool WillHaveRoom(Bytes size, Bytes limit) const { return held() - leaving_ + size <= limit; }
  Bytes leaving() const { return leaving_; }
  Bytes LeavingOf(const std::string& tenant) const { return MovingOf(tenant).leaving; }
  // The claims that are held lazily, and the promises, oldest first.
  const std::map<LeaseId, const Lease*>& lazy() const { return lazy_; }
  const std::set<LeaseId>& promises() const { return promises_; }
  bool has_sole() const { return sole_ > 0; }
  // When a lease last gave up some of what was leaving.
  Time last_left() const { return last_left_; }
  // What leases, promises and admitted requests have.
  Bytes held() const { return leased_ + admitted_bytes_ + promised_; }
  // What counts against the tenant's quota: also the slabs that it is too slow to unmap.
  Bytes ChargedTo(const std::string& tenant) const {
    return totals_.Of(tenant) + mappings_.FindStalled(now_, tenant).bytes;
  }
  const WarmSlabs& warm() const { return warm_; }
  const Mappings& mappings() const { return mappings_; }

  // "7.1 GiB of 8.0 GiB are held, most by job rollout (pid 4121, 6.0 GiB)".
  std::string DescribeHeld() const;

  // REQUIRES: there is or will be room, or as much has just been given back.
  void Admit(const RoomRequest& request);
  // Forgets a request that is not yet ready, whatever its stage.
  void Withdraw(const RoomRequest& request);

  // The lease of a request that was ready is now at this address.
  void NoteMoved(const Lease& lease) { totals_.NoteMoved(lease); }
  // Charges a lease of an earlier daemon, room or not.
  void Restore(const Lease& lease);
  // Has `change` alter a lease that was ready and is only room. REQUIRES: any growth has just been
  // returned.
  void Change(Lease& claim, const std::function<void()>& change);
  // Makes `lease`, which was ready, LeaseState::kDraining.
  void Drain(Lease& lease);
  // Ends a lease that was ready. Its slab is kept until `warm_until`, or else freed.
  void Return(const Lease& lease, std::optional<Time> warm_until);

  void SlabCreated(SlabId slab);
  // Returns the request that has failed with the slab, unless it was withdrawn or will try again.
  std::optional<LeaseId> SlabFailed(SlabId slab, bool out_of_memory);
  void SlabFreed(SlabId slab);
  // The process will keep the slab mapped, if it is of a kind for that. REQUIRES: it has a slab.
  void NoteWriter(const Lease& lease, Holder writer);
  // The session has let go of the slab's mapping, if it had one.
  void SlabUnmapped(SlabId slab, SessionId session);

  void Advance(Time now);
  void FreeWarmSlabs() { FreeStaleSlabs(Time::max()); }
  // Only those that would do for a lease like this one.
  void FreeWarmSlabsFor(const Lease& lease);

  struct Ready {
    LeaseId lease;
    SlabId slab;
  };

  // Moves every request on as far as it can go. Call it after any of the changes above.
  std::vector<Ready> Schedule();

  // Why an admitted request is waiting for another process, and not only for the daemon, if it is.
  std::optional<Failure> DescribeStall(const RoomRequest& request) const;
  // An admitted request that is, and whose timeout has ended.
  const RoomRequest* FindOverdue() const;

 private:
  struct Creation {
    const RoomRequest* request;  // Null once withdrawn: the slab is freed as soon as it exists.
    int attempts = 0;
    std::uint64_t frees_before = 0;  // The value of frees_ when the last attempt began.
  };

  struct Freeing {
    Bytes size;
    Time since;
    bool slow = false;
  };

  // The room that a tenant has been promised, or is giving up.
  struct Moving {
    Bytes promised = 0;
    Bytes leaving = 0;
  };

  Moving MovingOf(const std::string& tenant) const;
  // Adds an admitted request to the totals, or with -1 takes it off them.
  void CountAdmitted(const RoomRequest& request, int sign);
  void CountPromised(const Lease& lease, int sign);
  void CountMoving(const std::string& tenant, Bytes Moving::* which, Bytes change);
  bool IsWithinQuota(const RoomRequest& request) const;
  std::optional<SlabId> TakeWarm(const RoomRequest& request);
  bool StaysMapped(const Lease& lease) const {
    return lease.traits().stays_mapped && !spec_.is_gpu;
  }
  bool FitsBeside(Bytes idle, const RoomRequest& request) const;
  void Start(const RoomRequest& request);
  void Attempt(SlabId slab);
  void AttemptWhenIdleSlabsAreGone(SlabId slab);
  void Finish(const Lease& lease, SlabId slab);
  void Free(WarmSlabs::Slab slab);
  void NoteFreeing(SlabId slab, Bytes size);
  void FreeStaleSlabs(Time now);
  void StopWaitingFor(SlabId freeing);
  void Uncharge(const Lease& lease);
  void Charge(const Lease& lease);
  void Count(const Lease& lease, int sign);

  PoolId id_;
  PoolSpec spec_;
  Effects* effects_;

  Bytes leased_ = 0;
  Bytes draining_ = 0;
  Bytes claimed_ = 0;
  Bytes parked_ = 0;
  Bytes leaving_ = 0;
  Bytes promised_ = 0;        // In promises, and in the admitted requests that have drawn on them.
  Bytes drawn_ = 0;           // Part of `promised_`: in those requests.
  Bytes owed_ = 0;            // Part of `promised_`: what is served first.
  Bytes admitted_bytes_ = 0;  // In the other admitted requests.
  int sole_ = 0;
  std::map<std::string, Moving> moving_;  // By tenant.
  std::map<LeaseId, const Lease*> lazy_;
  std::set<LeaseId> promises_;
  Time last_left_;
  Bytes freeing_bytes_ = 0;
  Bytes slow_bytes_ = 0;  // Part of freeing_bytes_.
  Time now_;
  std::uint64_t changes_ = 0;
  std::size_t leases_ = 0;
  std::uint64_t frees_ = 0;  // How many have ended.
  UsageTotals totals_;       // Of held().
  WarmSlabs warm_;
  Mappings mappings_;
  Card card_;

  std::map<LeaseId, const RoomRequest*> admitted_;  // Ids rise, so in the order of arrival.
  std::map<SlabId, Creation> creating_;
  std::map<SlabId, std::set<SlabId>> held_back_;  // Creations, and the frees that they wait for.
  std::map<SlabId, Freeing> freeing_;
  std::vector<Ready> ready_;
};

}  // namespace commpool::daemon
