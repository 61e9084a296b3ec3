// One device's budget, and the way of a request through it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/ledger/holdings.h"
#include "daemon/ledger/lease.h"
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
};

// Keeps leased plus idle bytes within the limit at every instant. A slab is charged from before its
// creation starts until after its destruction ends, so a request passes through these stages:
//
//   admitted   the room is promised to it, but idle slabs are still in the way.
//   creating   it is charged, and its slab is being made.
//   ready      it has a slab. Schedule() returns it.
//
// The pool keeps a pointer to a request until it is ready, has failed or is withdrawn.
class Pool {
 public:
  // Each warm slab costs the daemon an fd, however small it is.
  static constexpr std::size_t kMaxWarmSlabs = 1024;
  // After this, nothing waits for a free that it could do without.
  static constexpr std::chrono::seconds kSlowFree{1};

  // Appends what it wants done to `effects`, which must outlive it.
  Pool(PoolId id, PoolSpec spec, Effects& effects);

  const PoolSpec& spec() const { return spec_; }
  PoolUsage usage() const;
  const Holdings& holdings() const { return holdings_; }
  // Rises whenever what is held does.
  std::uint64_t changes() const { return changes_; }

  // Below what is held, it takes nothing away, and nothing is admitted until enough has ended.
  void SetLimit(Bytes limit) { spec_.limit = limit; }

  // Whether `size` fits beside the leases, once idle slabs have given way.
  bool HasRoom(Bytes size) const { return held() + size <= spec_.limit; }
  // What leases and admitted requests have.
  Bytes held() const { return leased_ + promised_; }

  // "7.1 GiB of 8.0 GiB are held, most by job rollout (pid 4121, 6.0 GiB)".
  std::string DescribeHeld() const;

  // REQUIRES: HasRoom(request.size), or as much has just been given back.
  void Admit(const Lease& request);
  // Forgets a request that is not yet ready, whatever its stage.
  void Withdraw(const Lease& request);

  // Charges a lease of an earlier daemon, room or not.
  void Restore(const Lease& lease);
  // Takes `size` off a claim that was ready.
  void Shrink(Lease& claim, Bytes size);
  // Makes `lease`, which was ready, LeaseState::kDraining.
  void Drain(Lease& lease);
  // Ends a lease that was ready. Its slab is kept until `warm_until`, or else freed.
  void Return(const Lease& lease, std::optional<Time> warm_until);

  void SlabCreated(SlabId slab);
  // Returns the request that has failed with the slab, unless it was withdrawn or will try again.
  std::optional<LeaseId> SlabFailed(SlabId slab, bool out_of_memory);
  void SlabFreed(SlabId slab);

  void Advance(Time now);
  void FreeWarmSlabs() { FreeStaleSlabs(Time::max()); }

  struct Ready {
    LeaseId lease;
    SlabId slab;
  };

  // Moves every request on as far as it can go. Call it after any of the changes above.
  std::vector<Ready> Schedule();

 private:
  struct Creation {
    const Lease* request;  // Null once withdrawn: the slab is freed as soon as it exists.
    int attempts = 0;
    std::uint64_t frees_before = 0;  // The value of frees_ when the last attempt began.
  };

  struct Freeing {
    Bytes size;
    Time since;
    bool slow = false;
  };

  void Start(const Lease& request);
  void Attempt(SlabId slab);
  void AttemptWhenIdleSlabsAreGone(SlabId slab);
  void Finish(const Lease& request, SlabId slab);
  void Free(WarmSlabs::Slab slab);
  void NoteFreeing(SlabId slab, Bytes size);
  void FreeStaleSlabs(Time now);
  void StopWaitingFor(SlabId freeing);
  void Uncharge(const Lease& lease);

  PoolId id_;
  PoolSpec spec_;
  Effects* effects_;

  Bytes leased_ = 0;
  Bytes draining_ = 0;
  Bytes claimed_ = 0;
  Bytes promised_ = 0;  // To the admitted.
  Bytes freeing_bytes_ = 0;
  Bytes slow_bytes_ = 0;  // Part of freeing_bytes_.
  Time now_;
  std::uint64_t changes_ = 0;
  std::size_t leases_ = 0;
  std::uint64_t frees_ = 0;  // How many have ended.
  Holdings holdings_;        // Of leased_ and promised_.
  WarmSlabs warm_;

  std::map<LeaseId, const Lease*> admitted_;  // Ids rise, so in the order of arrival.
  std::map<SlabId, Creation> creating_;
  std::map<SlabId, std::set<SlabId>> held_back_;  // Creations, and the frees that they wait for.
  std::map<SlabId, Freeing> freeing_;
  std::vector<Ready> ready_;
};

}  // namespace commpool::daemon
