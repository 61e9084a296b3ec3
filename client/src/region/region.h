// A region as its callers see it: thread-safe, with a handle for each buffer.
#pragma once

#include "client/src/base/gate.h"
#include "client/src/base/handle.h"
#include "client/src/memory/allocator_functions.h"
#include "client/src/plan/arena.h"
#include "client/src/region/chunks.h"

namespace commpool::client {

struct RegionConfig {
  GroupLabel label;
  std::optional<int> gpu;  // Its ordinal. None for the host.
  bool keep = true;
  bool frozen = false;
  bool trimmed_by_caller = false;
};

class Lender;

// The methods are documented in commpool.h. A turn suspends and resumes it.
//
// The lock is never held while waiting. A call that needs the chunks takes an Access, and other
// calls wait for that, but a release or a close is left to its holder and returns. A call waits for
// room without the Access, so the region serves those that need none. It lives as long as its
// handle, any of its buffers, or any turn that it is a part of.
class Region final : public SegmentSource, public Resource {
 public:
  struct State {
    bool suspended = false;
    bool kept = true;                  // Whether this suspension keeps the bytes.
    std::optional<Switch> new_switch;  // For the daemon, once the Access ends.
  };

  // The region, to one thread alone between Enter() and Leave(). While this lives, that thread's
  // waits end when the region is closed.
  class Access {
   public:
    explicit Access(Region& region) : region_(region) { region.fork_guard.Check(); }
    Access(const Access&) = delete;
    ~Access() { Leave(); }

    // Waits as Gate::Await does for another thread's. Unless `even_if_closed`, throws if it is.
    void Enter(Seconds timeout, bool even_if_closed = false);
    void Leave() noexcept {
      if (std::exchange(entered_, false)) region_.EndAccess();
    }

    // Held throughout a suspend or a resume, which enters and leaves as it waits.
    ScopeGuard BeginSwitch(Seconds timeout) const {
      return region_.switching_.Pass(region_.mutex_, timeout);
    }
    ScopeGuard NoteWait(Seconds timeout) const { return region_.switching_.NoteWait(timeout); }

    const RegionConfig& config() const { return region_.config_; }
    Chunks& chunks() const { return region_.chunks_; }
    State& state() const { return region_.state_; }
    const std::shared_ptr<KeptSlabs>& kept() const { return region_.kept_; }
    // The part of Lend() that can fail.
    void PrepareToLend() const;
    // Lets the daemon ask for its chunks that are still resident. REQUIRES: it is suspended.
    void Lend() const;
    // Whether its memory can go. A host region has nowhere to put the bytes that it keeps.
    bool CanLeave(bool keep) const { return config().gpu || !keep; }

   private:
    Region& region_;
    const Closable closable_{region_.closed, "the region"};
    bool entered_ = false;
  };

  Region(const std::shared_ptr<Session>& session, std::shared_ptr<KeptSlabs> kept,
         std::shared_ptr<Lender> lender, RegionConfig config);

  const Chunks::Source& source() const { return chunks_.source(); }

  UngroupedBuffer* NewBuffer(Bytes size, void* stream, Seconds timeout);
  commpool_allocator Allocator();
  void* Allocate(Bytes size, int device, void* stream) override;
  void Free(void* segment, void* stream) override;

  // Room to grow into, for as long as it lives. `first` is as in Chunks::Spare.
  void SetSpareRoom(std::weak_ptr<SpareRoom> spare, bool first);
  // Whether a suspend or a resume is in progress, or is waiting for room.
  bool IsSwitching();
  void Trim();
  // Calls `change(chunks)` with the Access.
  void WithChunks(const std::function<void(Chunks&)>& change);
  void CheckOpen() const;
  void Shut() noexcept;
  commpool_region_stats Stats();

 private:
  class Buffer;

  static constexpr Seconds kPatience{10};

  std::optional<Bytes> Take(Bytes size, void* stream, const Hold& room, Seconds timeout,
                            Bytes& lacking);
  bool CouldFit(Bytes more, Seconds timeout);
  void Give(Bytes offset, Bytes size, void* stream) noexcept;
  bool IsCapturing(void* stream) const;
  Chunks::Spare spare();
  // These require the Access.
  enum class Reclaiming { kNothing, kChunks, kAddresses };
  void Reclaim(Reclaiming what);
  void EndAccess() noexcept;

  const RegionConfig config_;

  // These belong to the thread that has the Access.
  std::shared_ptr<KeptSlabs> kept_;
  std::shared_ptr<Lender> lender_;
  Chunks chunks_;
  State state_;
  Arena arena_;
  std::vector<Range> in_flight_;  // Released, but work may still be running on them.

  Mutex mutex_;
  Gate gate_{"region " + config_.label.name, kPatience};  // Of the Access.
  Gate switching_{"region " + config_.label.name, kPatience};
  std::vector<Range> released_ COMMPOOL_GUARDED_BY(mutex_);
  std::map<void*, Bytes> segments_ COMMPOOL_GUARDED_BY(mutex_);
  std::weak_ptr<SpareRoom> spare_ COMMPOOL_GUARDED_BY(mutex_);
  bool spare_is_first_ COMMPOOL_GUARDED_BY(mutex_) = false;
  // As of the end of the latest Access.
  commpool_region_stats stats_ COMMPOOL_GUARDED_BY(mutex_){};
  HoldId claim_ COMMPOOL_GUARDED_BY(mutex_){};
  RegionUse use_ COMMPOOL_GUARDED_BY(mutex_);

  ScopeGuard reporting_;  // Last, since heartbeats read the rest while it lives.
};

}  // namespace commpool::client
