#include "client/src/group/group.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "client/src/base/warning.h"
#include "common/check.h"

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

Group::Group(std::shared_ptr<Session> session, GroupConfig config)
    : name_(config.label.name),
      poison_(config.poison),
      slabs_(Open(std::move(session), config)),
      registrar_(config.mode, gpu_ ? &*gpu_ : nullptr, config.label.size, config.limit, slabs_,
                 *agreement_),
      placement_(slabs_, registrar_, *agreement_, allocator_, provisioner_, config.check),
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
      placement_(slabs_, registrar_, *agreement_, allocator_, provisioner_, false) {}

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
  const MutexLock lock(OwnMutex());
  AwaitOpen();
  WhileBusy([&] { registrar_.Add(communicator, std::move(name)); });
}

commpool_registration_info Group::DescribeRegistration(void* communicator) {
  fork_guard_.Check();
  return registrar_.Describe(communicator);
}

void Group::Reserve(Bytes size, Seconds timeout) {
  CheckSize(size);
  const MutexLock lock(OwnMutex());
  AwaitOpen(&timeout);
  RefuseInCapture("reserve");
  suspension_.Refuse("reserve");
  WhileBusy([&] { placement_.Reserve(size, timeout); });
}

Buffer& Group::Acquire(Bytes size, void* stream, Seconds timeout) {
  if (size - 1 >= kMaxSize) CheckSize(size);
  const MutexLock lock(OwnMutex());
  AwaitOpen(&timeout);
  if (streams_) SwitchToCapture(streams_->CaptureOf(stream));
  const bool in_graph = in_capture_.has_value();
  if (unused_ == nullptr) unused_ = &handles_.emplace_back(Buffer{{this}});
  // Straight into the handle: copying an allocation that was just written stalls the processor.
  if (in_graph || !placement_.TryAcquire(size, unused_->allocation)) {
    suspension_.Refuse("acquire");
    Allocation allocation{};
    WhileBusy([&] {
      slabs_.Freeze(in_graph);
      allocation = placement_.Acquire(size, timeout);
    });
    unused_->allocation =
        allocation;  // Only now, since queued releases change which handle is next.
  }
  Buffer& buffer = *std::exchange(unused_, unused_->next_unused);
  if (streams_) Begin(buffer, stream);
  return buffer;
}

// What a capture has released may be reused only in that capture.
void Group::SwitchToCapture(StreamOrder::CaptureId capture) {
  if (capture == capture_) return;
  allocator_.PinGraph();
  for (Buffer& buffer : handles_) buffer.of_capture = false;
  in_capture_.reset();
  capture_ = capture;
  if (capture != StreamOrder::kNoCapture) in_capture_.emplace(*gpu_, capture);
}

// Orders a new buffer after its memory's earlier users, or gives it back and throws.
void Group::Begin(Buffer& buffer, void* stream) {
  try {
    if (in_capture_) {
      WhileBusy([&] {
        streams_->BeginInGraph(MemoryOf(buffer), stream, slabs_.source().stream_limit);
        in_capture_->Begin(MemoryOf(buffer), stream);
        NoteOnce(graph_streams_, stream);
        if (!buffer.slab().exportable() && slabs_.source().group.size > 1 && RegistersInGraphs()) {
          WarnOnce(
              "a CUDA graph has a buffer in a slab that is neither planned nor reserved. If NCCL "
              "fails to register that in the capture, it keeps the memory for good: mark a step or "
              "reserve room before capturing, or set NCCL_GRAPH_REGISTER=0");
        }
      });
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
  const MutexLock lock(mutex_);
  NoteOnce(buffer.streams, stream);
  buffer.in_graph |= in_graph;
}

void Group::HandToStream(Buffer& buffer, void* stream) {
  RecordStream(buffer, stream);
  if (!streams_) return;
  const MutexLock lock(OwnMutex());
  AwaitIdle();
  if (buffer.in_graph) return;  // Within a graph, the order is that of the capture.
  streams_->End(MemoryOf(buffer), buffer.streams.front());
  streams_->Begin(MemoryOf(buffer), stream);
}

void Group::EndUse(Buffer& buffer, void* stream) {
  RecordStream(buffer, stream);
  if (!streams_) return;
  const MutexLock lock(OwnMutex());
  AwaitIdle();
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
  {
    const MutexLock lock(mutex_);
    if (streams_ && !buffer.use_ended) NoteOnce(buffer.streams, stream);
    if (is_busy()) return queued_.push_back(&buffer);
    GiveBack(buffer);
    if (!closed_ || !ReturnEmptySlabs()) return;
  }
  delete this;
}

void Group::MarkStep() {
  const MutexLock lock(OwnMutex());
  AwaitOpen();
  if (streams_ && streams_->AnyCapturing()) return;
  SwitchToCapture(StreamOrder::kNoCapture);
  suspension_.Refuse("mark a step");
  WhileBusy([&] { placement_.MarkStep(); });
}

void Group::Trim() {
  const MutexLock lock(OwnMutex());
  AwaitOpen();
  RefuseInCapture("trim");
  WhileBusy([&] { placement_.Trim(); });
  suspension_.ForgetSlabs();
}

void Group::Unpin(void* stream) {
  const MutexLock lock(OwnMutex());
  AwaitIdle();
  if (!streams_) return;
  RefuseInCapture("unpin");
  for (Buffer& buffer : handles_) {
    if (std::exchange(buffer.in_graph, false)) NoteOnce(buffer.streams, stream);
  }
  if (!allocator_.pins().empty()) NoteOnce(graph_streams_, stream);
  UnpinGraphs();
  for (Buffer* buffer : std::exchange(pinned_, {})) GiveBack(*buffer);
  if (closed_) std::ignore = ReturnEmptySlabs();
}

void Group::UnpinGraphs() {
  for (const Range& pin : allocator_.pins()) {
    const StreamOrder::Memory memory(slabs_.at(pin.slab).data() + pin.offset, pin.size);
    for (void* stream : graph_streams_) streams_->End(memory, stream);
  }
  graph_streams_.clear();
  allocator_.UnpinGraphs();
}

void Group::Suspend() {
  const MutexLock lock(OwnMutex());
  AwaitOpen();
  RefuseInCapture("suspend");
  const std::string live = DescribeLive();
  const auto refuse_if_live = [&] {
    if (live.empty()) return;
    throw Failure(Code::kFailedPrecondition, "cannot suspend group ", name_, ": ", live);
  };
  WhileBusy([&] { suspension_.Suspend(refuse_if_live); });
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
                " of slab ", static_cast<std::uint64_t>(allocation.in->id), ", is ",
                buffer.in_graph ? "pinned by a CUDA graph" : "still live");
  }
  if (count > kNamed) text += Cat("; so are ", count - kNamed, " more");
  if (count > 0) return Cat(text, ". Release each, and drop its tensors and views.");
  if (!allocator_.pins().empty()) return "it has memory pinned by a CUDA graph. Unpin that first.";
  if (!segments_ || segments_->bytes() == 0) return "";
  return Cat("a MemPool still has ", FormatBytes(segments_->bytes()),
             " of it. Destroy that first.");
}

bool Group::Resume(Seconds timeout, const Hold* promise) {
  const MutexLock lock(OwnMutex());
  AwaitOpen(&timeout);
  RefuseInCapture("resume");
  const bool suspended = suspension_.suspended();
  if (suspended) WhileBusy([&] { suspension_.Admit(Room::kForSlabs, 0, timeout, promise); });
  return suspended;
}

void Group::Meet(Seconds timeout, const std::function<void(Agreement&)>& work) {
  const MutexLock lock(OwnMutex());
  AwaitOpen(&timeout);
  WhileBusy([&] {
    const auto wait = slabs_.NoteWait(timeout);
    work(*agreement_);
  });
}

Hold Group::Claim(Bytes size, Seconds timeout) {
  CheckSize(size);
  const MutexLock lock(OwnMutex());
  AwaitOpen(&timeout);
  if (!session()) throw Failure(Code::kUnsupported, "a dry run has no pool to claim room in");
  RefuseInCapture("claim");
  Hold claim;
  WhileBusy([&] { claim = suspension_.Admit(Room::kForCaller, size, timeout, nullptr); });
  return claim;
}

void Group::Rebind(Transport transport) {
  const MutexLock lock(OwnMutex());
  AwaitOpen();
  const Slabs::Source& source = slabs_.source();
  WhileBusy([&] {
    placement_.Rebind(ExchangeOver(std::move(transport), source.group),
                      source.session ? source.session->daemon_id() : 0);
  });
}

commpool_allocator Group::Allocator() {
  const MutexLock lock(OwnMutex());
  AwaitOpen();
  if (!gpu_) throw Failure(Code::kUnsupported, "only a group on a GPU has a segment allocator");
  if (!segments_) segments_ = std::make_shared<Segments>(slabs_.source(), registrar_.mode());
  return segments_->Open();
}

void Group::Close(bool deregister) {
  if (!fork_guard_.IsHere()) return;  // So that a child can leave a `with` block.
  const MutexLock lock(mutex_);
  if (is_busy()) {
    closing_ = true;
    const bool from_inside = busy_ == std::this_thread::get_id();
    if (from_inside || !deregister) {
      Abandon();
      for (const Deadline brief(kBriefWait); !from_inside && is_busy() && !brief.over();) {
        idle_.WaitFor(mutex_, brief.left());
      }
      idle_.NotifyOne();
      return;
    }
    try {
      AwaitIdle();
    } catch (const Failure&) {
      Abandon();
      throw;
    }
  }
  closing_ = false;
  try {
    if (deregister && !closed_) RefuseInCapture("close");
  } catch (const Failure& failure) {
    if (failure.code() != Code::kInternal) throw;  // A GPU that has gone captures nothing.
  }
  Shut(deregister);
  std::ignore = ReturnEmptySlabs();
}

void Group::Destroy() noexcept {
  if (!fork_guard_.IsHere() || Exiting()) return;
  {
    const MutexLock lock(mutex_);
    destroyed_ = true;
    Abandon();
    // If it is busy, it is giving back the slab of a buffer that outlived it, and frees itself
    // after that. Or the process is exiting, from inside a call or beside one, and must not wait
    // for it.
    if (is_busy() || !ReturnEmptySlabs()) return;
  }
  delete this;
}

commpool_stats Group::Stats() {
  const MutexLock lock(OwnMutex());
  commpool_stats stats = is_busy() ? stats_before_busy_ : CountStats();
  stats.pinned_buffers += pinned_.size();
  stats.segment_bytes = segments_ ? segments_->bytes() : 0;
  return stats;
}

commpool_stats Group::CountStats() const {
  const BufferAllocator::Counts& counts = allocator_.counts();
  commpool_stats stats{.reserved_bytes = slabs_.reserved_bytes(),
                       .peak_reserved_bytes = slabs_.peak_reserved_bytes(),
                       .live_bytes = counts.live_bytes,
                       .peak_live_bytes = counts.peak_live_bytes,
                       .planned_bytes = allocator_.plan().extent(),
                       .live_buffers = counts.live_buffers + counts.pinned_buffers,
                       .pinned_buffers = counts.pinned_buffers,
                       .slabs = slabs_.all().size(),
                       .communicators = registrar_.communicators(),
                       .local_ranks = static_cast<std::uint64_t>(agreement_->local_ranks()),
                       .acquires = counts.acquires,
                       .planned_acquires = counts.planned_acquires,
                       .steps = counts.steps,
                       .plans = counts.plans,
                       .departures = counts.departures,
                       .daemon_calls = slabs_.daemon_calls(),
                       .registrations = registrar_.registrations(),
                       .exchanges = agreement_->exchanges(),
                       .suspended_bytes = suspension_.bytes()};
  for (const auto& [id, slab] : slabs_.all()) {
    stats.registered_bytes += registrar_.Took(id) ? slab.size() : 0;
    stats.deposited_slabs += slab.origin() == Origin::kClient ? 1 : 0;
  }
  return stats;
}

std::vector<Plan::Entry> Group::PlanEntries() {
  const MutexLock lock(OwnMutex());
  const auto& entries = is_busy() ? plan_before_busy_ : allocator_.plan().entries();
  return entries ? *entries : std::vector<Plan::Entry>();
}

void Group::AwaitOpen(Seconds* timeout) {
  if (is_busy()) AwaitIdle(timeout);
  if (closed_ || closing_.load(std::memory_order_relaxed)) {
    throw Failure(Code::kFailedPrecondition, "group ", name_, " is closed");
  }
}

// Each waiter wakes the next, so that one call's end does not wake them all.
void Group::AwaitIdle(Seconds* timeout) {
  if (!is_busy()) return;
  if (busy_ == std::this_thread::get_id()) {
    throw Failure(Code::kFailedPrecondition, "group ", name_,
                  " was called from inside its own exchange, or from a handler that it ran");
  }
  const bool has_timeout = timeout != nullptr && *timeout > Seconds::zero();
  const Deadline deadline(has_timeout ? *timeout : Seconds::zero());
  RunningTimeout behind_a_wait(kBriefWait);
  while (is_busy()) {
    idle_.WaitFor(mutex_, RunningTimeout::kSlice);
    if (!is_busy()) break;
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
    mutex_.Unlocked(CheckInterrupt);
  }
  idle_.NotifyOne();
  if (has_timeout) *timeout = deadline.left();
}

// Runs `work` unlocked, with the group to this thread alone.
void Group::WhileBusy(const std::function<void()>& work) {
  COMMPOOL_CHECK(!is_busy());
  stats_before_busy_ = CountStats();
  plan_before_busy_ = allocator_.plan().entries();
  busy_ = std::this_thread::get_id();
  std::exception_ptr failure;
  try {
    mutex_.Unlocked([&] {
      const Closable closable(closing_, "the group");
      std::optional<RelaxedCapture> relaxed;
      if (gpu_) relaxed.emplace();
      work();
    });
  } catch (...) {
    failure = std::current_exception();
  }
  slabs_.Freeze(false);
  busy_ = {};
  for (Buffer* buffer : queued_) GiveBack(*buffer);
  queued_.clear();
  idle_.NotifyOne();
  if (left_to_abandon_) Abandon();
  if (failure) std::rethrow_exception(failure);
}

void Group::RefuseInCapture(const char* call) {
  if (streams_ && streams_->AnyCapturing()) {
    throw Failure(Code::kUnsupported, "cannot ", call, " while a stream of group ", name_,
                  " is capturing a CUDA graph");
  }
  SwitchToCapture(StreamOrder::kNoCapture);
}

void Group::GiveBack(Buffer& buffer) noexcept {
  COMMPOOL_DCHECK(!is_busy());
  if (!streams_) {
    allocator_.Release(buffer.allocation);
  } else if (!GiveBackOnGpu(buffer)) {
    return pinned_.push_back(&buffer);
  }
  buffer.next_unused = std::exchange(unused_, &buffer);
}

// Returns false if the buffer must stay pinned.
bool Group::GiveBackOnGpu(Buffer& buffer) noexcept {
  if (std::exchange(buffer.of_capture, false) && Order(*in_capture_, buffer, /*poison=*/false)) {
    for (void* stream : buffer.streams) NoteOnce(graph_streams_, stream);
    buffer.slab().MarkDiscard();
    allocator_.ReleaseInGraph(buffer.allocation);
  } else {
    const bool ordered = !buffer.in_graph && Order(*streams_, buffer, poison_);
    if (buffer.in_graph) buffer.slab().MarkDiscard();
    if (buffer.in_graph || (!ordered && !closed_)) return false;
    allocator_.Release(buffer.allocation);
  }
  buffer.streams.clear();
  buffer.in_graph = buffer.use_ended = false;
  return true;
}

void Group::Shut(bool deregister) {
  if (std::exchange(closed_, true)) return;
  if (segments_) segments_->Close();
  SwitchToCapture(StreamOrder::kNoCapture);
  // NCCL has its users destroy their graphs before they deregister.
  try {
    if (deregister) UnpinGraphs();
  } catch (const Failure&) {
    allocator_.UnpinGraphs();  // The GPU has gone, and runs no graph.
  }
  for (Buffer& buffer : handles_) buffer.in_graph &= !deregister;
  for (Buffer* buffer : std::exchange(pinned_, {})) GiveBack(*buffer);
  // Deregistering must also wait for the work on buffers that are still live.
  if (streams_) {
    for (Buffer& buffer : handles_) Order(*streams_, buffer, /*poison=*/false);
  }
  suspension_.ForgetSlabs();
  WhileBusy([&] { provisioner_.Close(deregister); });
}

// Or has the busy call do so as it ends. Work may still be running on slabs that this cannot give
// back, so they stay until the process ends.
void Group::Abandon() noexcept {
  left_to_abandon_ = is_busy();
  if (left_to_abandon_) return;
  try {
    Shut(/*deregister=*/false);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

// Gives back the slabs of a closed group as they empty. Returns whether the group is to be freed.
bool Group::ReturnEmptySlabs() noexcept {
  try {
    while (provisioner_.HasSpentSlabs()) WhileBusy([&] { provisioner_.Sweep(); });
  } catch (const std::exception&) {
    return false;  // As in Abandon().
  }
  return destroyed_ && slabs_.all().empty();
}

}  // namespace commpool::client
