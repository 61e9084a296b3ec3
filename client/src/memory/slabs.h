// The slabs that a group holds: their leases and their mappings.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "client/src/base/types.h"
#include "client/src/memory/backing.h"
#include "client/src/memory/stream_order.h"
#include "client/src/session/session.h"

namespace commpool::client {

// What a group claims room for: its next slabs, or also memory that its caller allocates.
enum class Room { kForSlabs, kForCaller };

// A lease and its memory. Only Slabs makes one.
class Slab {
 public:
  // Is given what is left of the slab when its group lets go, and keeps it for as long as needed.
  using Keeper = std::function<void(std::shared_ptr<void>)>;

  SlabId id() const { return id_; }
  Bytes size() const { return size_; }
  std::byte* data() const { return data_; }  // Null in a dry run.
  Origin origin() const { return origin_; }
  bool revoked() const { return hold_.revoked(); }
  bool exportable() const { return exportable_; }  // Known to be, as NCCL needs.

  // The daemon is not to keep it warm: a graph has had it, or its room is wanted.
  void MarkDiscard() { discard_ = true; }
  // Work on it, or its deregistration, is not known to have ended well.
  void MarkUnclean() { hold_.SetUnclean(true); }
  // See AddressRange::Quarantine.
  void Quarantine() { mapping_->range.Quarantine(); }
  // For a registration that stays with its communicator.
  void LeaveWith(Keeper keeper) { keepers_.push_back(std::move(keeper)); }

 private:
  friend class Slabs;

  Slab(SlabId id, Bytes size) : id_(id), size_(size) {}

  SlabId id_;
  Bytes size_;
  std::byte* data_ = nullptr;
  Hold hold_;  // Before the mapping, which must end first.
  Origin origin_ = Origin::kDaemon;
  std::unique_ptr<Mapping> mapping_;
  bool exportable_ = false;
  bool discard_ = false;
  bool announced_ = false;  // As registered, which also keeps the daemon from reusing it.
  std::vector<Keeper> keepers_;
};

// Not thread-safe.
class Slabs {
 public:
  // Where the slabs come from. With no session it is a dry run, whose slabs have no memory.
  struct Source {
    std::shared_ptr<Session> session;
    PoolInfo pool;
    GroupLabel group;
    const CudaDevice* gpu = nullptr;  // Both null on the host.
    StreamOrder* streams = nullptr;
    Seconds stream_limit{};
    bool retries_when_full = true;  // See full_device.h.
  };

  explicit Slabs(Source source) : source_(std::move(source)) {}

  // Says that nothing uses the slab any more. It goes back in the next Lease() or Sweep().
  void Return(SlabId id);
  const std::set<SlabId>& returned() const { return returned_; }

  // Gives back the returned slabs. Throws only if their streams do not finish.
  void Sweep();
  // Sweeps, and returns whether any slab is left.
  bool HoldsAny() {
    Sweep();
    return !slabs_.empty();
  }

  // Trades the returned slabs for a new one. They go back even if this fails: see TopUp(). On a
  // GPU, NCCL can register one that is `for_nccl`. REQUIRES: `size` is a multiple of the
  // granularity.
  Slab& Lease(Bytes size, bool for_nccl, Seconds timeout);

  // Claims what a slab of `size` needs beyond the returned slabs and those in `trade`, so that the
  // next Lease() cannot be refused. Call it before returning them: if it throws, nothing is lost.
  // The claim lasts until that lease, or until the result is destroyed. It does not wait.
  ScopeGuard TopUp(Bytes size, const std::vector<SlabId>& trade);
  // The same with room that the caller has waited for.
  ScopeGuard TopUp(Hold room) { return Keep(top_up_, std::move(room)); }
  Bytes topped_up() const { return top_up_.size(); }
  // The bytes of the returned slabs and of those in `trade`.
  Bytes Traded(const std::vector<SlabId>& trade) const;

  // Any thread may call these two. The first holds nothing if the daemon will not have the group
  // wait while it has the `traded` bytes.
  Hold ClaimTopUp(Bytes size, Bytes traded, Seconds timeout);
  Hold ClaimRoom(Room use, Bytes size, const ClaimTerms& terms, Seconds timeout);
  // The next leases draw on `room`. What is left goes with the result, unless it is taken back.
  ScopeGuard DrawOn(Hold room) { return Keep(room_, std::move(room)); }
  Hold TakeRoom() { return std::move(room_); }

  // Returns once the daemon is there, or throws kUnavailable.
  void AwaitDaemon(Seconds timeout) const {
    if (source_.session && !frozen_) source_.session->AwaitDaemon(timeout);
  }

  // While frozen, for a graph's capture, Lease() throws and Sweep() does nothing.
  void Freeze(bool frozen) { frozen_ = frozen; }
  bool frozen() const { return frozen_; }

  // Blocks until the work on the slab's released buffers is done.
  void Finish(const Slab& slab);

  void AnnounceRegistration(Slab& slab, Mode mode, std::span<const std::string> names);

  unsigned revocations() const {
    return source_.session ? source_.session->holds().revocations() : 0;
  }

  // Whether the pool's limit allows a slab of `size`. Before it says no it asks the daemon, since
  // an operator may have raised the limit.
  bool IsWithinLimit(Bytes size);

  // False if any lease is sure to fail, so that no slab should be traded for one.
  bool CanLease() const { return !frozen_ && (!source_.session || source_.session->reachable()); }

  Slab& at(SlabId id) { return slabs_.at(id); }
  const std::map<SlabId, Slab>& all() const { return slabs_; }

  const Source& source() const { return source_; }
  const PoolInfo& pool() const { return source_.pool; }
  Bytes reserved_bytes() const { return reserved_bytes_; }
  Bytes peak_reserved_bytes() const { return peak_reserved_bytes_; }
  std::uint64_t daemon_calls() const { return daemon_calls_; }

 private:
  std::vector<Hold> UnmapReturned();
  void LeaveToNccl(Slab& slab);
  auto Retrying(auto attempt) const;
  void Obtain(Slab& slab, bool for_nccl, std::span<Hold> trade, Seconds timeout);
  void Map(Slab& slab, const PrivateFd* fd);
  ScopeGuard Keep(Hold& place, Hold hold);
  void Release(std::span<Hold> holds);

  const Source source_;
  Bytes limit_ = source_.pool.limit;  // As last heard.
  std::map<SlabId, Slab> slabs_;
  std::set<SlabId> returned_;
  std::uint64_t last_id_ = 0;
  Hold room_;
  Hold top_up_;
  bool frozen_ = false;
  // Whether the driver exports an imported slab again. Unknown until the first one for NCCL.
  std::optional<bool> reexports_;
  Bytes reserved_bytes_ = 0;
  Bytes peak_reserved_bytes_ = 0;
  std::atomic<std::uint64_t> daemon_calls_{0};
};

}  // namespace commpool::client
