// What a session holds, so that it can be put right with a daemon that has restarted.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "client/src/session/channel.h"
#include "client/src/session/lease.h"
#include "common/mutex.h"

namespace commpool::client {

// Thread-safe.
class HoldTable {
 public:
  struct Entry {
    LeaseId lease;  // 0 while the daemon does not count this.
    std::string pool;
    Bytes size;
    GroupLabel group;
    std::shared_ptr<const PrivateFd> fd;  // Of a named slab, to hand back.
    bool lost = false;                    // The daemon forgot it. At best a claim stands for it.
    bool unclean = false;
    ClaimUse use = ClaimUse::kPlain;  // Of a claim.
    bool resized = false;             // The daemon may have missed its latest size.
    ClaimState state;
  };

  HoldId Add(Entry entry);
  // Returns those that the daemon counts.
  std::vector<SlabReturn> Remove(std::span<const HoldId> holds);

  // 0 if the daemon has lost the lease.
  LeaseId Find(HoldId hold) const;
  // As it stands, whether or not the daemon has lost it.
  Entry at(HoldId hold) const;
  Bytes SizeOf(HoldId hold) const;
  void SetUnclean(HoldId hold, bool unclean);

  // These two are for claims.
  void Resize(HoldId hold, Bytes size, ClaimState state);
  // A request has taken this much of its room, as the daemon knows.
  void NoteDrawn(HoldId hold, Bytes size);

  // Rises at each Remove() and Resize().
  std::uint64_t removals() const;

  // Makes a daemon's count of this session equal to ours: it gives back what it has let go of
  // meanwhile, or never heard was granted, hands back the fds that are wanted, and tells it the
  // claims' sizes. REQUIRES: nothing is added meanwhile.
  void Reconcile(Channel& channel);
  // Claims room for what the daemon has lost, as far as there is any.
  void ClaimLost(Channel& channel);

  void SetRevoked(std::vector<std::uint64_t> leases);
  // Changes whenever the set of revoked leases does. Cheap enough for every acquire.
  unsigned revocations() const { return revocations_.load(std::memory_order_relaxed); }
  // False for a hold that has ended.
  bool IsRevoked(HoldId hold) const;

 private:
  mutable Mutex mutex_;
  std::map<HoldId, Entry> holds_ COMMPOOL_GUARDED_BY(mutex_);
  std::uint64_t last_hold_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  std::uint64_t removals_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  bool some_uncounted_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::vector<std::uint64_t> revoked_ COMMPOOL_GUARDED_BY(mutex_);  // Sorted.
  std::atomic<unsigned> revocations_{0};
};

}  // namespace commpool::client
