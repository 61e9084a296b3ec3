#include "client/src/group/group.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "client/src/collective/advice.h"

namespace commpool::client {
namespace {

// How long a wait for room may last before it counts as more than a call to the daemon. Also how
// long an abandon gives the busy call to end.
constexpr Seconds kBriefWait{0.5};

StreamOrder::Memory MemoryOf(const Buffer& buffer) {
  return {buffer.data(), buffer.allocation.size};
}

void NoteOnce(std::vector<void*>& streams, void* stream) {
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

// Notes the work on the buffer's streams. If one is in another capture than `order`'s, a graph may
// use the buffer.
bool Order(StreamOrder& order, Buffer& buffer, bool poison) noexcept {
  try {
    for (void* stream : buffer.streams) order.End(MemoryOf(buffer), stream);
    if (poison && !buffer.streams.empty()) order.Poison(MemoryOf(buffer), buffer.streams.back());
    return true;
  } catch (const Failure& failure) {
    buffer.in_graph |= failure.code() == Code::kUnsupported;
    return false;
  }
}

}  // namespace

// Gives this thread the group to itself, unlocked.
class Group::Busy {
 public:
  Busy(Group& group, Lock& lock)
      : group_(group), lock_(lock), closable_(group.closing_, "the group") {
    group.stats_before_busy_ = group.placement_.Stats();
    group.plan_before_busy_ = group.placement_.plan();
    group.busy_ = std::this_thread::get_id();
    lock.unlock();
    if (group.gpu_) relaxed_.emplace();
  }
  Busy(const Busy&) = delete;

  ~Busy() {
    group_.slabs_.Freeze(false);
    lock_.lock();
    group_.busy_ = {};
    for (Buffer* buffer : group_.queued_) group_.GiveBack(*buffer);
    group_.queued_.clear();
    group_.idle_.notify_one();
    if (group_.left_to_abandon_) group_.Abandon(lock_);
  }

 private:
  Group& group_;
  Lock& lock_;
  const Closable closable_;
  std::optional<RelaxedCapture> relaxed_;
};

Group::Group(std::shared_ptr<Session> session, GroupConfig config)
    : name_(config.label.name),
      poison_(config.poison),
      slabs_(Open(std::move(session), config)),
      registrar_(config.mode, gpu_ ? &*gpu_ : nullptr, config.label.size, config.limit, slabs_,
                 *agreement_),
      placement_(slabs_, registrar_, *agreement_, config.check),
      reporting_(slabs_.source().session->Report([this] {
        const commpool_stats stats = Stats();
        const GroupLabel& label = slabs_.source().group;
        return GroupUse{label.id, label.rank, stats.live_bytes, stats.peak_live_bytes};
      })) {}

Group::Group(Bytes granularity)
    : name_("dry run"),
      agreement_(std::in_place, name_, 0, 1, nullptr, false, Seconds::zero()),
      slabs_({.pool = {name_, granularity, kMaxSize}}),
      registrar_(Mode::kNone, nullptr, 1, Seconds::zero(), slabs_, *agreement_),
      placement_(slabs_, registrar_, *agreement_, false) {}

Slabs::Source Group::Open(std::shared_ptr<Session> session, GroupConfig& config) {
  const auto open_gpu = [&] {
    if (config.gpu && !gpu_) streams_.emplace(gpu_.emplace(*config.gpu));
  };
  GroupLabel& label = config.label;
  if (config.transport.communicator != nullptr) open_gpu();
  agreement_.emplace(name_, label.rank, label.size,
                     ExchangeOver(std::move(config.transport), label),
                     config.check || config.mode != Mode::kNone, config.limit);
  Hash settings;
  settings.Add(label.size).Add(config.gpu ? 1 : 0);
  settings.Add(static_cast<std::uint64_t>(config.mode)).Add(config.check ? 1 : 0);
  PoolInfo pool;
  label.id = agreement_->Open(settings.value(), session->daemon_id(), [&] {
    open_gpu();
    pool = session->OpenPool(gpu_ ? gpu_->gpu().uuid : "host");
  });
  return {.session = std::move(session),
          .pool = std::move(pool),
          .group = label,
          .gpu = gpu_ ? &*gpu_ : nullptr,
          .streams = streams_ ? &*streams_ : nullptr,
          .stream_limit = config.limit};
}

Exchange Group::ExchangeOver(Transport transport, const GroupLabel& label) {
  if (transport.communicator == nullptr) return std::move(transport.exchange);
  if (transport.exchange || !gpu_) {
    throw Failure(Code::kInvalidArgument,
                  "exchange_communicator is for a GPU group that has no exchange callback");
  }
  return ExchangeOverNccl(*gpu_, transport.communicator, label.rank, label.size);
}

void Group::AddCommunicator(void* communicator, std::string name) {
  Lock lock = AwaitOpen();
  const Busy busy(*this, lock);
  registrar_.Add(communicator, std::move(name));
}

commpool_registration_info Group::DescribeRegistration(void* communicator) {
  fork_guard_.Check();
  return registrar_.Describe(communicator);
}

void Group::Reserve(Bytes size, Seconds timeout) {
  CheckSize(size);
  Lock lock = AwaitOpen(&timeout);
  RefuseInCapture("reserve");
  const Busy busy(*this, lock);
  placement_.Reserve(size, timeout);
}

Buffer& Group::Acquire(Bytes size, void* stream, Seconds timeout) {
  if (size - 1 >= kMaxSize) CheckSize(size);
  Lock lock = AwaitOpen(&timeout);
  if (streams_) SwitchToCapture(streams_->CaptureOf(stream));
  const bool in_graph = in_capture_.has_value();
  if (unused_ == nullptr) unused_ = &handles_.emplace_back(Buffer{{this}});
  // Straight into the handle: copying an allocation that was just written stalls the processor.
  if (in_graph || !placement_.TryAcquire(size, unused_->allocation)) {
    Allocation allocation{};
    {
      const Busy busy(*this, lock);
      slabs_.Freeze(in_graph);
      allocation = placement_.Acquire(size, timeout);
    }
    unused_->allocation =
        allocation;  // Only now, since queued releases change which handle is next.
  }
  Buffer& buffer = *std::exchange(unused_, unused_->next_unused);
  if (streams_) Begin(lock, buffer, stream);
  return buffer;
}

// What a capture has released may be reused only in that capture.
void Group::SwitchToCapture(StreamOrder::CaptureId capture) {
  if (capture == capture_) return;
  placement_.PinGraph();
  for (Buffer& buffer : handles_) buffer.of_capture = false;
  in_capture_.reset();
  capture_ = capture;
  if (capture != StreamOrder::kNoCapture) in_capture_.emplace(*gpu_, capture);
}

// Orders a new buffer after its memory's earlier users, or gives it back and throws.
void Group::Begin(Lock& lock, Buffer& buffer, void* stream) {
  try {
    if (in_capture_) {
      const Busy busy(*this, lock);
      streams_->BeginInGraph(MemoryOf(buffer), stream, slabs_.source().stream_limit);
      in_capture_->Begin(MemoryOf(buffer), stream);
      NoteOnce(graph_streams_, stream);
      if (!buffer.allocation.slab->exportable && slabs_.source().group.size > 1 &&
          RegistersInGraphs()) {
        WarnOnce(
            "a CUDA graph has a buffer in a slab that is neither planned nor reserved. If NCCL "
            "fails to register that in the capture, it keeps the memory for good: mark a step or "
            "reserve room before capturing, or set NCCL_GRAPH_REGISTER=0");
      }
    } else {
      streams_->Begin(MemoryOf(buffer), stream);
    }
    buffer.streams.push_back(stream);
    buffer.in_graph = buffer.of_capture = in_capture_.has_value();
  } catch (...) {
    GiveBack(buffer);
    throw;
  }
}

void Group::RecordStream(Buffer& buffer, void* stream) {
  fork_guard_.Check();
  if (!streams_) return;
  const bool in_graph = streams_->CaptureOf(stream) != StreamOrder::kNoCapture;
  const Lock lock(mutex_);
  NoteOnce(buffer.streams, stream);
  buffer.in_graph |= in_graph;
}

void Group::HandToStream(Buffer& buffer, void* stream) {
  RecordStream(buffer, stream);
  if (!streams_) return;
  const Lock lock = AwaitIdle();
  if (buffer.in_graph) return;  // Within a graph, the order is that of the capture.
  streams_->End(MemoryOf(buffer), buffer.streams.front());
  streams_->Begin(MemoryOf(buffer), stream);
}

void Group::EndUse(Buffer& buffer, void* stream) {
  RecordStream(buffer, stream);
  if (!streams_) return;
  const Lock lock = AwaitIdle();
  const bool captured = buffer.of_capture && streams_->CaptureOf(stream) == capture_;
  if (buffer.in_graph && !captured) return;  // It will be pinned.
  if (captured) {
    in_capture_->End(MemoryOf(buffer), stream);
    NoteOnce(graph_streams_, stream);
  } else if (poison_) {
    streams_->Poison(MemoryOf(buffer), stream);
  } else {
    streams_->End(MemoryOf(buffer), stream);
  }
  buffer.streams.clear();
  buffer.use_ended = true;
}

void Group::Release(Buffer& buffer, void* stream) noexcept {
  if (!fork_guard_.IsHere() || Exiting()) return;
  if (poison_ && !streams_) std::memset(buffer.data(), 0xff, buffer.allocation.size);
  Lock lock(mutex_);
  if (streams_ && !buffer.use_ended) NoteOnce(buffer.streams, stream);
  if (is_busy()) return queued_.push_back(&buffer);
  GiveBack(buffer);
  if (closed_) ReturnEmptySlabs(std::move(lock));
}

void Group::MarkStep() {
  Lock lock = AwaitOpen();
  if (streams_ && streams_->AnyCapturing()) return;
  SwitchToCapture(StreamOrder::kNoCapture);
  const Busy busy(*this, lock);
  placement_.MarkStep();
}

void Group::Trim() {
  Lock lock = AwaitOpen();
  RefuseInCapture("trim");
  const Busy busy(*this, lock);
  placement_.Trim();
}

void Group::Unpin(void* stream) {
  Lock lock = AwaitIdle();
  if (!streams_) return;
  RefuseInCapture("unpin");
  for (Buffer& buffer : handles_) {
    if (std::exchange(buffer.in_graph, false)) NoteOnce(buffer.streams, stream);
  }
  if (!placement_.pins().empty()) NoteOnce(graph_streams_, stream);
  UnpinGraphs();
  for (Buffer* buffer : std::exchange(pinned_, {})) GiveBack(*buffer);
  if (closed_) ReturnEmptySlabs(std::move(lock));
}

void Group::UnpinGraphs() {
  for (const Range& pin : placement_.pins()) {
    const StreamOrder::Memory memory(slabs_.at(pin.slab).data + pin.offset, pin.size);
    for (void* stream : graph_streams_) streams_->End(memory, stream);
  }
  graph_streams_.clear();
  placement_.UnpinGraphs();
}

void Group::Suspend() {
  Lock lock = AwaitOpen();
  RefuseInCapture("suspend");
  const std::string live = DescribeLive();
  const Busy busy(*this, lock);
  placement_.Suspend([&] {
    if (live.empty()) return;
    throw Failure(Code::kFailedPrecondition, "cannot suspend group ", name_, ": ", live);
  });
}

// Empty if nothing is.
std::string Group::DescribeLive() const {
  std::set<const Buffer*> unused;
  for (const Buffer* buffer = unused_; buffer != nullptr; buffer = buffer->next_unused) {
    unused.insert(buffer);
  }
  constexpr std::size_t kNamed = 3;
  std::size_t count = 0;
  std::string text;
  for (const Buffer& buffer : handles_) {
    if (unused.contains(&buffer) || ++count > kNamed) continue;
    const Allocation& allocation = buffer.allocation;
    text += Cat(count == 1 ? "" : "; ", "buffer ", allocation.serial + 1, " of ", allocation.size,
                " bytes (", FormatBytes(allocation.size), "), at offset ", allocation.offset,
                " of slab ", static_cast<std::uint64_t>(allocation.slab->id), ", is ",
                buffer.in_graph ? "pinned by a CUDA graph" : "still live");
  }
  if (count > kNamed) text += Cat("; so are ", count - kNamed, " more");
  if (count > 0) return Cat(text, ". Release each, and drop its tensors and views.");
  if (!placement_.pins().empty()) return "it has memory pinned by a CUDA graph. Unpin that first.";
  if (!segments_ || segments_->bytes() == 0) return "";
  return Cat("a MemPool still has ", FormatBytes(segments_->bytes()),
             " of it. Destroy that first.");
}

void Group::Resume(Seconds timeout) {
  Lock lock = AwaitOpen(&timeout);
  RefuseInCapture("resume");
  const Busy busy(*this, lock);
  placement_.Resume(timeout);
}

LeaseId Group::Claim(Bytes size, Seconds timeout) {
  CheckSize(size);
  Lock lock = AwaitOpen(&timeout);
  if (!session()) throw Failure(Code::kUnsupported, "a dry run has no pool to claim room in");
  RefuseInCapture("claim");
  const Busy busy(*this, lock);
  return placement_.Claim(size, timeout);
}

void Group::Rebind(Transport transport) {
  Lock lock = AwaitOpen();
  const Busy busy(*this, lock);
  const Slabs::Source& source = slabs_.source();
  placement_.Rebind(ExchangeOver(std::move(transport), source.group),
                    source.session ? source.session->daemon_id() : 0);
}

commpool_allocator Group::Allocator() {
  const Lock lock = AwaitOpen();
  if (!gpu_) throw Failure(Code::kUnsupported, "only a group on a GPU has a segment allocator");
  if (!segments_) segments_ = std::make_shared<Segments>(slabs_.source(), registrar_.mode());
  return segments_->Open();
}

void Group::Close(bool deregister) {
  if (!fork_guard_.IsHere()) return;  // So that a child can leave a `with` block.
  Lock lock(mutex_);
  if (is_busy()) {
    closing_ = true;
    const bool from_inside = busy_ == std::this_thread::get_id();
    if (from_inside || !deregister) {
      Abandon(lock);
      if (!from_inside) idle_.wait_for(lock, kBriefWait, [this] { return !is_busy(); });
      idle_.notify_one();
      return;
    }
    try {
      WaitWhileBusy(lock, nullptr);
    } catch (const Failure&) {
      if (!lock.owns_lock()) lock.lock();
      Abandon(lock);
      throw;
    }
  }
  closing_ = false;
  try {
    if (deregister && !closed_) RefuseInCapture("close");
  } catch (const Failure& failure) {
    if (failure.code() != Code::kInternal) throw;  // A GPU that has gone captures nothing.
  }
  Shut(lock, deregister);
  ReturnEmptySlabs(std::move(lock));
}

void Group::Destroy() noexcept {
  if (!fork_guard_.IsHere() || Exiting()) return;
  Lock lock(mutex_);
  destroyed_ = true;
  // If it is busy, it is giving back the slab of a buffer that outlived it, and frees itself after
  // that. Or the process is exiting, from inside a call or beside one, and must not wait for it.
  Abandon(lock);
  if (!is_busy()) ReturnEmptySlabs(std::move(lock));
}

commpool_stats Group::Stats() {
  fork_guard_.Check();
  const Lock lock(mutex_);
  commpool_stats stats = is_busy() ? stats_before_busy_ : placement_.Stats();
  stats.pinned_buffers += pinned_.size();
  stats.segment_bytes = segments_ ? segments_->bytes() : 0;
  return stats;
}

std::vector<Plan::Entry> Group::PlanEntries() {
  fork_guard_.Check();
  const Lock lock(mutex_);
  const auto& entries = is_busy() ? plan_before_busy_ : placement_.plan();
  return entries ? *entries : std::vector<Plan::Entry>();
}

Group::Lock Group::AwaitIdle(Seconds* timeout) {
  fork_guard_.Check();
  Lock lock(mutex_);
  if (is_busy()) WaitWhileBusy(lock, timeout);
  return lock;
}

// Each waiter wakes the next, so that one call's end does not wake them all.
void Group::WaitWhileBusy(Lock& lock, Seconds* timeout) {
  if (busy_ == std::this_thread::get_id()) {
    throw Failure(Code::kFailedPrecondition, "group ", name_,
                  " was called from inside its own exchange, or from a handler that it ran");
  }
  const bool has_timeout = timeout != nullptr && *timeout > Seconds::zero();
  const Deadline deadline(has_timeout ? *timeout : Seconds::zero());
  RunningTimeout behind_a_wait(kBriefWait);
  while (!idle_.wait_for(lock, RunningTimeout::kSlice, [this] { return !is_busy(); })) {
    if (has_timeout && deadline.over()) {
      throw Failure(Code::kTimeout, "waited ", timeout->count(),
                    " s for another thread's call on group ", name_,
                    slabs_.waiting() ? ", which is waiting for room" : "");
    }
    if (!slabs_.waiting()) behind_a_wait = RunningTimeout(kBriefWait);
    if (timeout != nullptr && !has_timeout && behind_a_wait.Spent()) {
      throw Failure(Code::kOutOfMemory, "another thread is waiting for room for group ", name_,
                    ". Pass timeout= to wait behind it.");
    }
    lock.unlock();
    CheckInterrupt();
    lock.lock();
  }
  idle_.notify_one();
  if (has_timeout) *timeout = deadline.left();
}

Group::Lock Group::AwaitOpen(Seconds* timeout) {
  Lock lock = AwaitIdle(timeout);
  if (closed_ || closing_.load(std::memory_order_relaxed)) {
    throw Failure(Code::kFailedPrecondition, "group ", name_, " is closed");
  }
  return lock;
}

void Group::RefuseInCapture(const char* call) {
  if (streams_ && streams_->AnyCapturing()) {
    throw Failure(Code::kUnsupported, "cannot ", call, " while a stream of group ", name_,
                  " is capturing a CUDA graph");
  }
  SwitchToCapture(StreamOrder::kNoCapture);
}

// REQUIRES: the lock is held and the group is not busy.
void Group::GiveBack(Buffer& buffer) noexcept {
  if (!streams_) {
    placement_.Release(buffer.allocation);
  } else if (!GiveBackOnGpu(buffer)) {
    return pinned_.push_back(&buffer);
  }
  buffer.next_unused = std::exchange(unused_, &buffer);
}

// Returns false if the buffer must stay pinned.
bool Group::GiveBackOnGpu(Buffer& buffer) noexcept {
  if (std::exchange(buffer.of_capture, false) && Order(*in_capture_, buffer, /*poison=*/false)) {
    for (void* stream : buffer.streams) NoteOnce(graph_streams_, stream);
    placement_.ReleaseInGraph(buffer.allocation);
  } else {
    const bool ordered = !buffer.in_graph && Order(*streams_, buffer, poison_);
    if (buffer.in_graph) buffer.allocation.slab->discard = true;
    if (buffer.in_graph || (!ordered && !closed_)) return false;
    placement_.Release(buffer.allocation);
  }
  buffer.streams.clear();
  buffer.in_graph = buffer.use_ended = false;
  return true;
}

void Group::Shut(Lock& lock, bool deregister) {
  if (std::exchange(closed_, true)) return;
  if (segments_) segments_->Close();
  SwitchToCapture(StreamOrder::kNoCapture);
  // NCCL has its users destroy their graphs before they deregister.
  try {
    if (deregister) UnpinGraphs();
  } catch (const Failure&) {
    placement_.UnpinGraphs();  // The GPU has gone, and runs no graph.
  }
  for (Buffer& buffer : handles_) buffer.in_graph &= !deregister;
  for (Buffer* buffer : std::exchange(pinned_, {})) GiveBack(*buffer);
  // Deregistering must also wait for the work on buffers that are still live.
  if (streams_) {
    for (Buffer& buffer : handles_) Order(*streams_, buffer, /*poison=*/false);
  }
  const Busy busy(*this, lock);
  placement_.Close(deregister);
}

// Or has the busy call do so as it ends. Work may still be running on slabs that this cannot give
// back, so they stay until the process ends.
void Group::Abandon(Lock& lock) noexcept {
  left_to_abandon_ = is_busy();
  if (left_to_abandon_) return;
  try {
    Shut(lock, /*deregister=*/false);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

// Gives back the slabs of a closed group as they empty.
void Group::ReturnEmptySlabs(Lock lock) noexcept {
  const auto spent = [](const auto& entry) { return entry.second.spent(); };
  try {
    while (std::ranges::any_of(slabs_.all(), spent)) {
      const Busy busy(*this, lock);
      slabs_.Sweep();
    }
  } catch (const std::exception&) {
    return;  // As in Abandon().
  }
  if (!destroyed_ || !slabs_.all().empty()) return;
  lock.unlock();
  delete this;
}

}  // namespace commpool::client
