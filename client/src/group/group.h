// A group as its callers see it: thread-safe, with a handle for each buffer.
#pragma once

#include <deque>

#include "client/src/group/graphs.h"
#include "client/src/group/placement.h"
#include "client/src/group/segments.h"
#include "client/src/group/suspension.h"
#include "common/mutex.h"
#include "commpool/commpool.h"

namespace commpool::client {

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
// The lock is never held while waiting. A call that must wait enters the gate and works unlocked;
// other calls wait for it, but a release is queued and returns. So a finalizer can release a buffer
// from any thread, even from inside the exchange callback, without deadlock. A close ends that
// call's wait, and if it cannot wait for the call, leaves the closing to it.
//
// A call that waits for room needs no slab meanwhile, but only the other ranks. So it waits in a
// second gate, the meeting, which stops only the calls that may need the ranks too, or must wait.
//
// A group frees itself once it has been destroyed and its last slab has gone back.
class Group : public Resource {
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
  // `timeout` is for another thread's call.
  void Suspend(std::optional<Seconds> timeout = std::nullopt);
  bool IsSuspended();
  // Returns whether it was suspended. With a `promise`, which every rank has or none, the room
  // comes from that.
  bool Resume(Seconds timeout, const Hold* promise = nullptr);
  // Lets a turn's ranks meet as the group's do. `work` may wait up to `timeout` for room.
  void Meet(Seconds timeout, const std::function<void(Agreement&)>& work);
  Hold Claim(Bytes size, Seconds timeout);
  const std::shared_ptr<Session>& session() const { return slabs_.source().session; }
  const PoolInfo& pool() const { return slabs_.pool(); }
  const GroupLabel& label() const { return slabs_.source().group; }
  bool has_peers() const { return has_peers_; }  // And a way to them.
  void Rebind(Transport transport);
  bool IsRevoked(const Buffer& buffer) const {
    fork_guard.Check();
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
    fork_guard.Check();
    return mutex_;
  }

  // A wait is taken off `timeout`, if the call has one.
  [[gnu::always_inline]] inline void AwaitOpen(Seconds* timeout = nullptr)
      COMMPOOL_REQUIRES(mutex_);
  // The same for a call that a meeting may stand in the way of.
  void AwaitOpenToMeet(bool meets, Seconds* timeout = nullptr) COMMPOOL_REQUIRES(mutex_);
  bool IsBehindMeeting(bool meets) const COMMPOOL_REQUIRES(mutex_) {
    return meeting_.busy() && (meets || suspended_);
  }
  // Whether a request for memory may have to meet the other ranks.
  bool MayMeet(Seconds timeout) const {
    return agreement_->binding() || (has_peers_ && timeout > Seconds::zero());
  }
  bool in_call() const COMMPOOL_REQUIRES(mutex_) { return gate_.busy() || meeting_.busy(); }
  [[gnu::always_inline]] inline void CheckOpen() const;
  // These run `work` unlocked, in the gate and in the meeting.
  void WhileBusy(const std::function<void()>& work) COMMPOOL_REQUIRES(mutex_);
  void WhileMeeting(Seconds timeout, const std::function<void()>& work) COMMPOOL_REQUIRES(mutex_);
  std::exception_ptr RunUnlocked(const std::function<void()>& work) COMMPOOL_REQUIRES(mutex_);

  // These require that nobody is in the gate.
  [[gnu::always_inline]] inline void PrepareToAcquire(void* stream) COMMPOOL_REQUIRES(mutex_);
  void AcquireSlowly(Bytes size, void* stream, Seconds timeout) COMMPOOL_REQUIRES(mutex_);
  bool TryWith(Hold& room, Seconds& timeout,
               const std::function<std::optional<Placement::Lack>()>& call)
      COMMPOOL_REQUIRES(mutex_);
  Hold Admit(Room use, Bytes size, Seconds timeout, const Hold* promise) COMMPOOL_REQUIRES(mutex_);
  std::string DescribeLive() const COMMPOOL_REQUIRES(mutex_);
  commpool_stats CountStats() const COMMPOOL_REQUIRES(mutex_);
  [[gnu::always_inline]] inline void GiveBack(Buffer& buffer) noexcept COMMPOOL_REQUIRES(mutex_);
  void RefuseInCapture(const char* call) COMMPOOL_REQUIRES(mutex_);
  void Begin(Buffer& buffer, void* stream) COMMPOOL_REQUIRES(mutex_);
  void Shut(bool deregister) COMMPOOL_REQUIRES(mutex_);
  [[nodiscard]] bool ReturnEmptySlabs() noexcept COMMPOOL_REQUIRES(mutex_);

  void Abandon() noexcept COMMPOOL_REQUIRES(mutex_);

  // In the order of construction: each may use those above it.
  const std::string name_;
  const bool poison_ = false;
  Gate gate_{"group " + name_, Gate::kForEver};
  std::optional<CudaDevice> gpu_;
  std::optional<StreamOrder> streams_;
  std::optional<Agreement> agreement_;
  // These belong to the thread in the gate while there is one, and otherwise to the holder of the
  // lock.
  Slabs slabs_;
  Registrar registrar_;
  BufferAllocator allocator_{slabs_.pool().granularity,
                             [this](const SlabUse& slab) { return provisioner_.IsBound(slab); }};
  SlabProvisioner provisioner_{slabs_, registrar_, *agreement_, allocator_};
  Suspension suspension_{slabs_, *agreement_, allocator_, provisioner_};
  Placement placement_;
  const bool has_peers_ = agreement_->connected();
  std::optional<Graphs> graphs_;  // On a GPU.

  Mutex mutex_;
  Gate meeting_{"group " + name_, Gate::kForEver};
  // As of the time when the thread in the gate entered it.
  commpool_stats stats_before_busy_ COMMPOOL_GUARDED_BY(mutex_){};
  std::shared_ptr<const std::vector<Plan::Entry>> plan_before_busy_ COMMPOOL_GUARDED_BY(mutex_);
  bool suspended_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::vector<Buffer*> queued_ COMMPOOL_GUARDED_BY(mutex_);  // Released since then.

  std::shared_ptr<Segments> segments_ COMMPOOL_GUARDED_BY(mutex_);
  std::deque<Buffer> handles_ COMMPOOL_GUARDED_BY(mutex_);
  Buffer* unused_ COMMPOOL_GUARDED_BY(mutex_) = nullptr;
  std::atomic<bool> closing_{false};  // The waits of the calls in progress are to end.
  bool left_to_abandon_ COMMPOOL_GUARDED_BY(mutex_) = false;  // By those calls, on their way out.
  bool destroyed_ COMMPOOL_GUARDED_BY(mutex_) = false;
  ScopeGuard reporting_;  // Last, since heartbeats read the rest while it lives.
};

}  // namespace commpool::client
