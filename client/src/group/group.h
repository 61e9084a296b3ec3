// A group as its callers see it: thread-safe, with a handle for each buffer.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "client/src/base/handle.h"
#include "client/src/group/placement.h"
#include "client/src/group/segments.h"

namespace commpool::client {

struct Buffer : Handle {
  std::byte* data() const {
    return allocation.slab->data ? allocation.slab->data + allocation.offset : nullptr;
  }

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
  void Resume(Seconds timeout);
  LeaseId Claim(Bytes size, Seconds timeout);
  const std::shared_ptr<Session>& session() const { return slabs_.source().session; }
  void Rebind(Transport transport);
  bool IsRevoked(const Buffer& buffer) const {
    fork_guard_.Check();
    return slabs_.IsRevoked(*buffer.allocation.slab);
  }
  commpool_allocator Allocator();
  void Close(bool deregister);
  void Destroy() noexcept;

  commpool_stats Stats();
  std::vector<Plan::Entry> PlanEntries();

 private:
  using Lock = std::unique_lock<std::mutex>;
  class Busy;

  ~Group() = default;

  Slabs::Source Open(std::shared_ptr<Session> session, GroupConfig& config);
  Exchange ExchangeOver(Transport transport, const GroupLabel& label);
  std::string DescribeLive() const;
  // These three are on the path of every buffer. The wait is taken off `timeout`, if the call has
  // one.
  [[gnu::always_inline]] inline Lock AwaitIdle(Seconds* timeout = nullptr);
  [[gnu::always_inline]] inline Lock AwaitOpen(Seconds* timeout = nullptr);
  [[gnu::always_inline]] inline void GiveBack(Buffer& buffer) noexcept;
  [[gnu::noinline]] void WaitWhileBusy(Lock& lock, Seconds* timeout);
  bool is_busy() const { return busy_ != std::thread::id(); }
  bool GiveBackOnGpu(Buffer& buffer) noexcept;
  void RefuseInCapture(const char* call);
  void SwitchToCapture(StreamOrder::CaptureId capture);
  void Begin(Lock& lock, Buffer& buffer, void* stream);
  void UnpinGraphs();
  void Shut(Lock& lock, bool deregister);
  void Abandon(Lock& lock) noexcept;
  void ReturnEmptySlabs(Lock lock) noexcept;

  // In the order of construction: each may use those above it.
  const ForkGuard fork_guard_;
  const std::string name_;
  const bool poison_ = false;
  std::optional<CudaDevice> gpu_;
  std::optional<StreamOrder> streams_;
  std::optional<Agreement> agreement_;
  Slabs slabs_;
  Registrar registrar_;
  Placement placement_;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::thread::id busy_;  // The thread that is working unlocked, if any.
  commpool_stats stats_before_busy_{};
  std::shared_ptr<const std::vector<Plan::Entry>> plan_before_busy_;
  std::vector<Buffer*> queued_;  // Released while the group was busy.
  std::vector<Buffer*> pinned_;  // Released, but in a graph, or their streams could not be noted.
  // Of the latest acquire. The capture may have ended since.
  StreamOrder::CaptureId capture_ = StreamOrder::kNoCapture;
  std::optional<StreamOrder> in_capture_;
  std::vector<void*> graph_streams_;  // On which the pinned graphs may have been launched.
  std::shared_ptr<Segments> segments_;
  std::deque<Buffer> handles_;
  Buffer* unused_ = nullptr;
  std::atomic<bool> closing_{false};  // The busy call's waits are to end.
  bool left_to_abandon_ = false;      // By the busy call, on its way out.
  bool closed_ = false;
  bool destroyed_ = false;
  std::shared_ptr<void> reporting_;  // Last, since heartbeats read the rest while it lives.
};

}  // namespace commpool::client
