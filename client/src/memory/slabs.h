// The slabs that a group holds: their leases and their mappings.
#pragma once

#include <map>
#include <optional>

#include "client/src/base/types.h"
#include "client/src/collective/registrations.h"
#include "client/src/memory/stream_order.h"
#include "client/src/session/session.h"

namespace commpool::client {

// Who cuts buffers from a slab. A retired slab gives no new ones, and goes back once it is empty.
enum class Role { kRetired, kDynamic, kPlan, kReserved };

// What a group claims room for: its next slabs, or also memory that its caller allocates.
enum class Room { kForSlabs, kForCaller };

struct Slab {
  // Retired, with no buffer left in it.
  bool spent() const { return role == Role::kRetired && live == 0; }
  // Its buffers are at the same offsets on ranks that make the same calls.
  bool laid_out() const { return role == Role::kPlan || role == Role::kReserved; }

  SlabId id;
  Bytes size;
  Role role = Role::kRetired;
  std::size_t live = 0;       // Buffers.
  std::byte* data = nullptr;  // Null in a dry run.

  LeaseId lease{};
  Origin origin = Origin::kDaemon;
  std::unique_ptr<Mapping> mapping;
  bool exportable = false;  // Known to be, as NCCL needs.
  bool unclean = false;
  bool discard = false;    // The daemon is not to keep it warm: a graph had it, or room is wanted.
  bool announced = false;  // As registered, which also keeps the daemon from reusing it.

  // True on all ranks or on none, from the agreement to register it until it is deregistered.
  bool registered = false;
  // With the group's first so many communicators, and those that it has left to their
  // communicators.
  std::vector<std::shared_ptr<Registrations::Entry>> registrations;
  std::vector<std::shared_ptr<Registrations::Entry>> abandoned;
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

  // Trades the spent, unregistered slabs for a new one, which is retired until it is given a role.
  // They go back even if this fails: see TopUp(). On a GPU, NCCL can register one that is
  // `for_nccl`. REQUIRES: `size` is a multiple of the granularity.
  Slab& Lease(Bytes size, bool for_nccl, Seconds timeout);

  // Claims what a slab of `size` needs beyond the spent slabs and those in `trade`, so that the
  // next Lease() cannot be refused. Call it before retiring them: if it throws, nothing is lost.
  // The claim lasts until that lease, or until the result is destroyed.
  //
  // It waits only if that trade is all that the group holds. If the daemon will not have it wait
  // while it holds them, it claims nothing, and the lease waits.
  [[nodiscard]] std::shared_ptr<void> TopUp(Bytes size, std::span<const SlabId> trade,
                                            Seconds timeout);

  // Holds room that the next leases draw on, until the rest is released or taken over.
  void ClaimRoom(Room use, Bytes size, Gang gang, Seconds timeout);
  void ReleaseRoom() noexcept;
  LeaseId TakeRoom() { return std::exchange(room_, std::nullopt).value(); }

  // While the result lives, the group counts as waiting for room. Any thread may ask whether it is.
  [[nodiscard]] std::shared_ptr<void> NoteWait(Seconds timeout) {
    if (timeout <= Seconds::zero()) return nullptr;
    ++waits_;
    return {nullptr, [this](void*) { --waits_; }};
  }
  bool waiting() const { return waits_ > 0; }

  // Returns once the daemon is there, or throws kUnavailable.
  void AwaitDaemon(Seconds timeout) const {
    if (source_.session && !frozen_) source_.session->AwaitDaemon(timeout);
  }

  // Gives back the spent, unregistered slabs. Throws only if their streams do not finish.
  void Sweep();

  // While frozen, for a graph's capture, Lease() throws and Sweep() does nothing.
  void Freeze(bool frozen) { frozen_ = frozen; }
  bool frozen() const { return frozen_; }

  // Blocks until the work on the slab's released buffers is done.
  void Finish(Slab& slab);

  void AnnounceRegistration(Slab& slab, Mode mode, std::span<const std::string> names);

  unsigned revocations() const { return source_.session ? source_.session->revocations() : 0; }
  bool IsRevoked(const Slab& slab) const;

  // Whether the pool's limit allows a slab of `size`. Before it says no it asks the daemon, since
  // an operator may have raised the limit.
  bool IsWithinLimit(Bytes size);

  // False if any lease is sure to fail, so that no slab should be traded for one.
  bool CanLease() const { return !frozen_ && (!source_.session || source_.session->reachable()); }

  Slab& at(SlabId id) { return slabs_.at(id); }
  // In the order of leasing.
  std::vector<Slab*> Where(std::predicate<const Slab&> auto wanted) {
    std::vector<Slab*> found;
    for (auto& [id, slab] : slabs_) {
      if (wanted(slab)) found.push_back(&slab);
    }
    return found;
  }
  const std::map<SlabId, Slab>& all() const { return slabs_; }

  const Source& source() const { return source_; }
  const PoolInfo& pool() const { return source_.pool; }
  Bytes reserved_bytes() const { return reserved_bytes_; }
  Bytes peak_reserved_bytes() const { return peak_reserved_bytes_; }
  std::uint64_t daemon_calls() const { return daemon_calls_; }

 private:
  std::vector<SlabReturn> UnmapSpent();
  void LeaveToNccl(Slab& slab);
  auto Retrying(auto attempt) const;
  void Obtain(Slab& slab, bool for_nccl, std::span<const SlabReturn> trade, Seconds timeout);
  void Map(Slab& slab, const PrivateFd* fd);
  void Return(std::span<const SlabReturn> slabs);

  const Source source_;
  Bytes limit_ = source_.pool.limit;  // As last heard.
  std::map<SlabId, Slab> slabs_;
  std::uint64_t last_id_ = 0;
  std::optional<LeaseId> room_;
  std::optional<LeaseId> top_up_;
  std::atomic<int> waits_{0};
  bool frozen_ = false;
  // Whether the driver exports an imported slab again. Unknown until the first one for NCCL.
  std::optional<bool> reexports_;
  Bytes reserved_bytes_ = 0;
  Bytes peak_reserved_bytes_ = 0;
  std::uint64_t daemon_calls_ = 0;
};

}  // namespace commpool::client
