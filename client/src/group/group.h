// A group as its callers see it: thread-safe, with a handle for each buffer.
#pragma once

#include <deque>
#include <thread>

#include "client/src/base/handle.h"
#include "client/src/group/placement.h"
#include "client/src/group/segments.h"
#include "client/src/group/suspension.h"
#include "common/mutex.h"
#include "commpool/commpool.h"

namespace commpool::client {

struct Buffer : Handle {
  Slab& slab() const { return *allocation.in->slab; }
  std::byte* data() const { return slab().data() ? slab().data() + allocation.offset : nullptr; }

  Allocation allocation{};
  // Where it was acquired, then those recorded, then where it was released. Empty on the host, and
  // while the handle is unused.
  std::vector<void*> streams;
  bool use_ended = false;   // Its last use has been noted, so the stream of its release is not.
  bool in_graph = false;    // A graph has its address, and may use it at any time.
  bool of_capture = false;  // The latest capture acquired it, and may reuse its memory.
  Buffer* next_unused = nullptr;
};

// How the ranks reach each other: by at most one of these.
struct Transport {
  Exchange exchange;
  void* communicator = nullptr;
};

struct GroupConfig {
  GroupLabel label;
  std::optional<int> gpu;  // Its ordinal. None for the host.
  Mode mode = Mode::kNone;
  bool check = false;
  bool poison = false;
  Transport transport;
  Seconds limit{};
};

// The methods are documented in commpool.h.
//
// The lock is never held while waiting. A call that must wait marks the group busy and works
// unlocked; other calls wait for it, but a release is queued and returns. So a finalizer can
// release a buffer from any thread, even from inside the exchange callback, without deadlock. A
// close ends the busy call's wait, and if it cannot wait for that call, leaves the closing to it.
//
// A group frees itself once it has been destroyed and its last slab has gone back.
class Group {
 public:
  Group(std::shared_ptr<Session> session, GroupConfig config);
  // A dry run.
  explicit Group(Bytes granularity);

  void AddCommunicator(void* communicator, std::string name);
  commpool_registration_info DescribeRegistration(void* communicator);
  void Reserve(Bytes size, Seconds timeout);
  Buffer& Acquire(Bytes size, void* stream, Seconds timeout);
  void RecordStream(Buffer& buffer, void* stream);
  void HandToStream(Buffer& buffer, void* stream);
  void EndUse(Buffer& buffer, void* stream);
  void Release(Buffer& buffer, void* stream) noexcept;
  void MarkStep();
  void Trim();
  void Unpin(void* stream);
  void Suspend();
  // Returns whether it was suspended. With a `promise`, which every rank has or none, the room
  // comes from that.
  bool Resume(Seconds timeout, const Hold* promise = nullptr);
  // Lets a turn's ranks meet as the group's do. `work` may wait up to `timeout` for room.
  void Meet(Seconds timeout, const std::function<void(Agreement&)>& work);
  Hold Claim(Bytes size, Seconds timeout);
  const std::shared_ptr<Session>& session() const { return slabs_.source().session; }
  const PoolInfo& pool() const { return slabs_.pool(); }
  const GroupLabel& label() const { return slabs_.source().group; }
  void Rebind(Transport transport);
  bool IsRevoked(const Buffer& buffer) const {
    fork_guard_.Check();
    return buffer.slab().revoked();
  }
  commpool_allocator Allocator();
  void Close(bool deregister);
  void Destroy() noexcept;

  commpool_stats Stats();
  std::vector<Plan::Entry> PlanEntries();

 private:
  ~Group() = default;

  Slabs::Source Open(std::shared_ptr<Session> session, GroupConfig& config);
  Exchange ExchangeOver(Transport transport, const GroupLabel& label);
  // Throws in a forked child, where another thread of the parent may have held it.
  Mutex& OwnMutex() COMMPOOL_LOCKING(lock_returned(mutex_)) {
    fork_guard_.Check();
    return mutex_;
  }

  // Taking turns. A wait is taken off `timeout`, if the call has one.
  bool is_busy() const COMMPOOL_REQUIRES(mutex_) { return busy_ != std::thread::id(); }
  [[gnu::always_inline]] inline void AwaitOpen(Seconds* timeout = nullptr)
      COMMPOOL_REQUIRES(mutex_);
  [[gnu::noinline]] void AwaitIdle(Seconds* timeout = nullptr) COMMPOOL_REQUIRES(mutex_);
  void WhileBusy(const std::function<void()>& work) COMMPOOL_REQUIRES(mutex_);

  // These require that the group is not busy.
  std::string DescribeLive() const COMMPOOL_REQUIRES(mutex_);
  commpool_stats CountStats() const COMMPOOL_REQUIRES(mutex_);
  [[gnu::always_inline]] inline void GiveBack(Buffer& buffer) noexcept COMMPOOL_REQUIRES(mutex_);
  bool GiveBackOnGpu(Buffer& buffer) noexcept COMMPOOL_REQUIRES(mutex_);
  void RefuseInCapture(const char* call) COMMPOOL_REQUIRES(mutex_);
  void SwitchToCapture(StreamOrder::CaptureId capture) COMMPOOL_REQUIRES(mutex_);
  void Begin(Buffer& buffer, void* stream) COMMPOOL_REQUIRES(mutex_);
  void UnpinGraphs() COMMPOOL_REQUIRES(mutex_);
  void Shut(bool deregister) COMMPOOL_REQUIRES(mutex_);
  [[nodiscard]] bool ReturnEmptySlabs() noexcept COMMPOOL_REQUIRES(mutex_);

  void Abandon() noexcept COMMPOOL_REQUIRES(mutex_);

  // In the order of construction: each may use those above it.
  const ForkGuard fork_guard_;
  const std::string name_;
  const bool poison_ = false;
  std::optional<CudaDevice> gpu_;
  std::optional<StreamOrder> streams_;
  std::optional<Agreement> agreement_;
  // These belong to the busy thread while there is one, and otherwise to the holder of the lock.
  Slabs slabs_;
  Registrar registrar_;
  BufferAllocator allocator_{slabs_.pool().granularity,
                             [this](const SlabUse& slab) { return provisioner_.IsBound(slab); }};
  SlabProvisioner provisioner_{slabs_, registrar_, *agreement_, allocator_};
  Suspension suspension_{slabs_, *agreement_, allocator_, provisioner_};
  Placement placement_;

  Mutex mutex_;
  CondVar idle_;
  // The thread that is working unlocked, if any.
  std::thread::id busy_ COMMPOOL_GUARDED_BY(mutex_);
  commpool_stats stats_before_busy_ COMMPOOL_GUARDED_BY(mutex_){};
  std::shared_ptr<const std::vector<Plan::Entry>> plan_before_busy_ COMMPOOL_GUARDED_BY(mutex_);
  std::vector<Buffer*> queued_ COMMPOOL_GUARDED_BY(mutex_);  // Released while the group was busy.
  // Released, but in a graph, or their streams could not be noted.
  std::vector<Buffer*> pinned_ COMMPOOL_GUARDED_BY(mutex_);
  // Of the latest acquire. The capture may have ended since.
  StreamOrder::CaptureId capture_ = StreamOrder::kNoCapture;
  std::optional<StreamOrder> in_capture_;
  std::vector<void*> graph_streams_;  // On which the pinned graphs may have been launched.
  std::shared_ptr<Segments> segments_ COMMPOOL_GUARDED_BY(mutex_);
  std::deque<Buffer> handles_ COMMPOOL_GUARDED_BY(mutex_);
  Buffer* unused_ COMMPOOL_GUARDED_BY(mutex_) = nullptr;
  std::atomic<bool> closing_{false};                          // The busy call's waits are to end.
  bool left_to_abandon_ COMMPOOL_GUARDED_BY(mutex_) = false;  // By the busy call, on its way out.
  bool closed_ COMMPOOL_GUARDED_BY(mutex_) = false;
  bool destroyed_ COMMPOOL_GUARDED_BY(mutex_) = false;
  ScopeGuard reporting_;  // Last, since heartbeats read the rest while it lives.
};

}  // namespace commpool::client
