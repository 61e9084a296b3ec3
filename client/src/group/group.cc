#include "client/src/group/group.h"

#include <cstring>
#include <set>

#include "client/src/collective/admission.h"
#include "common/check.h"

namespace commpool::client {

Group::Group(std::shared_ptr<Session> session, GroupConfig config)
    : name_(config.label.name),
      poison_(config.poison),
      slabs_(Open(std::move(session), config)),
      registrar_(config.mode, gpu_ ? &*gpu_ : nullptr, config.label.size, config.limit, slabs_,
                 *agreement_),
      placement_(slabs_, registrar_, *agreement_, allocator_, provisioner_, config.check) {
  if (gpu_) graphs_.emplace(slabs_, allocator_, handles_, poison_);
  reporting_ = slabs_.source().session->Report([this] {
    const commpool_stats stats = Stats();
    const GroupLabel& label = slabs_.source().group;
    return GroupUse{label.id, label.rank, stats.live_bytes, stats.peak_live_bytes};
  });
}

Group::Group(Bytes granularity)
    : name_("dry run"),
      agreement_(std::in_place),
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
  fork_guard.Check();
  return registrar_.Describe(communicator);
}

void Group::Reserve(Bytes size, Seconds timeout) {
  CheckSize(size);
  const MutexLock lock(OwnMutex());
  for (Hold room;;) {
    AwaitOpenToMeet(MayMeet(timeout), &timeout);
    RefuseInCapture("reserve");
    suspension_.Refuse("reserve");
    if (TryWith(room, timeout, [&] { return placement_.Reserve(size, timeout); })) return;
  }
}

Buffer& Group::Acquire(Bytes size, void* stream, Seconds timeout) {
  if (size - 1 >= kMaxSize) CheckSize(size);
  const MutexLock lock(OwnMutex());
  AwaitOpen(&timeout);
  PrepareToAcquire(stream);
  // Straight into the handle: copying an allocation that was just written stalls the processor.
  if ((graphs_ && graphs_->capturing()) || !placement_.TryAcquire(size, unused_->allocation))
    AcquireSlowly(size, stream, timeout);
  Buffer& buffer = *std::exchange(unused_, unused_->next_unused);
  if (graphs_) Begin(buffer, stream);
  return buffer;
}

void Group::PrepareToAcquire(void* stream) {
  if (graphs_) graphs_->SwitchTo(streams_->CaptureOf(stream));
  if (unused_ == nullptr) unused_ = &handles_.emplace_back(Buffer{{this}});
}

void Group::AcquireSlowly(Bytes size, void* stream, Seconds timeout) {
  Allocation allocation{};
  const auto acquire = [&] {
    slabs_.Freeze(graphs_ && graphs_->capturing());
    return placement_.Acquire(size, timeout, allocation);
  };
  Hold room;
  do {
    AwaitOpenToMeet(MayMeet(timeout), &timeout);
    PrepareToAcquire(stream);
    suspension_.Refuse("acquire");
  } while (!TryWith(room, timeout, acquire));
  unused_->allocation = allocation;  // Only now, since queued releases change which handle is next.
}

// Runs `call` in the gate, with `room` as a top-up. If it lacks something, this waits for that
// outside the gate and returns false. Anything may have changed by then.
bool Group::TryWith(Hold& room, Seconds& timeout,
                    const std::function<std::optional<Placement::Lack>()>& call) {
  const Deadline deadline(timeout);
  std::optional<Placement::Lack> lack;
  WhileBusy([&] {
    const ScopeGuard top_up = slabs_.TopUp(std::move(room));
    lack = call();
  });
  if (!lack) return true;
  const auto [slab, traded] = *lack;
  timeout = deadline.left();
  if (meeting_.busy()) {
    meeting_.Await(mutex_, &timeout);
  } else if (slab == 0) {
    WhileMeeting(timeout, [&] { session()->AwaitDaemon(timeout); });
  } else if (traded == 0) {
    room = Admit(Room::kForSlabs, slab, timeout, nullptr);
  } else {
    WhileMeeting(timeout, [&] { room = slabs_.ClaimTopUp(slab, traded, timeout); });
    AwaitOpen();
    if (!room) WhileBusy([&] { placement_.GiveUpTrade(); });
  }
  timeout = deadline.left();
  return false;
}

// Orders a new buffer after its memory's earlier users, or gives it back and throws.
void Group::Begin(Buffer& buffer, void* stream) {
  try {
    if (graphs_->capturing()) {
      WhileBusy([&] { graphs_->Begin(buffer, stream); });
    } else {
      graphs_->Begin(buffer, stream);
    }
    buffer.streams.push_back(stream);
    buffer.in_graph = buffer.of_capture = graphs_->capturing();
  } catch (...) {
    GiveBack(buffer);
    throw;
  }
}

void Group::RecordStream(Buffer& buffer, void* stream) {
  fork_guard.Check();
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
  gate_.Await(mutex_);
  graphs_->HandToStream(buffer, stream);
}

void Group::EndUse(Buffer& buffer, void* stream) {
  RecordStream(buffer, stream);
  if (!streams_) return;
  const MutexLock lock(OwnMutex());
  gate_.Await(mutex_);
  graphs_->EndUse(buffer, stream);
}

void Group::Release(Buffer& buffer, void* stream) noexcept {
  if (!fork_guard.IsHere() || Exiting()) return;
  if (poison_ && !streams_) std::memset(buffer.data(), 0xff, buffer.allocation.size);
  {
    const MutexLock lock(mutex_);
    if (streams_ && !buffer.use_ended) NoteOnce(buffer.streams, stream);
    if (gate_.busy()) return queued_.push_back(&buffer);
    GiveBack(buffer);
    if (!closed.load(std::memory_order_relaxed) || !ReturnEmptySlabs()) return;
  }
  delete this;
}

void Group::MarkStep() {
  const MutexLock lock(OwnMutex());
  AwaitOpenToMeet(agreement_->binding());
  if (streams_ && streams_->AnyCapturing()) return;
  if (graphs_) graphs_->SwitchTo(StreamOrder::kNoCapture);
  suspension_.Refuse("mark a step");
  WhileBusy([&] { placement_.MarkStep(); });
}

void Group::Trim() {
  const MutexLock lock(OwnMutex());
  AwaitOpenToMeet(agreement_->binding());
  RefuseInCapture("trim");
  WhileBusy([&] { placement_.Trim(); });
  suspension_.ForgetSlabs();
}

void Group::Unpin(void* stream) {
  const MutexLock lock(OwnMutex());
  if (!graphs_) return;
  gate_.Await(mutex_);
  RefuseInCapture("unpin");
  for (Buffer* buffer : graphs_->Unpin(stream)) GiveBack(*buffer);
  if (closed) std::ignore = ReturnEmptySlabs();
}

void Group::Suspend(std::optional<Seconds> timeout) {
  const MutexLock lock(OwnMutex());
  if (suspended_ && in_call()) return CheckOpen();
  AwaitOpenToMeet(has_peers_, timeout ? &*timeout : nullptr);
  RefuseInCapture("suspend");
  const std::string live = DescribeLive();
  const auto refuse_if_live = [&] {
    if (live.empty()) return;
    throw Failure(Code::kFailedPrecondition, "cannot suspend group ", name_, ": ", live);
  };
  WhileBusy([&] { suspension_.Suspend(refuse_if_live); });
}

bool Group::IsSuspended() {
  const MutexLock lock(OwnMutex());
  return suspended_;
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
  CheckOpen();
  if (!suspended_ && in_call()) return false;
  AwaitOpenToMeet(true, &timeout);
  RefuseInCapture("resume");
  if (!suspended_) return false;
  Admit(Room::kForSlabs, 0, timeout, promise);
  return true;
}

void Group::Meet(Seconds timeout, const std::function<void(Agreement&)>& work) {
  const MutexLock lock(OwnMutex());
  AwaitOpenToMeet(true, &timeout);
  WhileMeeting(timeout, [&] { work(*agreement_); });
}

Hold Group::Claim(Bytes size, Seconds timeout) {
  CheckSize(size);
  const MutexLock lock(OwnMutex());
  AwaitOpenToMeet(true, &timeout);
  if (!session()) throw Failure(Code::kUnsupported, "a dry run has no pool to claim room in");
  RefuseInCapture("claim");
  return Admit(Room::kForCaller, size, timeout, nullptr);
}

// Resumes the group if it is suspended, and returns `size` more bytes of room. There is one wait
// for both: two jobs that each held a claim could wait for their slabs for ever.
Hold Group::Admit(Room use, Bytes size, Seconds timeout, const Hold* promise) {
  const bool resumes = suspended_;
  const Operation operation = use == Room::kForSlabs ? Operation::kAdmit : Operation::kClaim;
  const Bytes total = RoundUp(size, pool().granularity) + suspension_.bytes();
  const auto ask = [&](Gang gang, Seconds left) {
    return slabs_.ClaimRoom(use, total, {.gang = gang, .source = promise}, left);
  };
  const auto in_gate = [this](std::optional<Seconds> limit, const std::function<void()>& work) {
    const MutexLock lock(mutex_);
    gate_.Await(mutex_, limit ? &*limit : nullptr);
    WhileBusy(work);
  };
  const auto holds_memory = [&] {
    bool holds = false;
    in_gate(timeout, [&] { holds = slabs_.HoldsAny(); });
    return holds && use == Room::kForSlabs;
  };
  Hold room;
  WhileMeeting(timeout, [&] {
    if (promise != nullptr) {
      agreement_->Gather({.operation = operation}, [&] { room = ask({}, timeout); }, timeout);
    } else {
      room = AdmitTogether(*agreement_, operation, ask, timeout, holds_memory);
    }
    if (!resumes) return;
    // No call can have begun a long wait there, since the group is suspended.
    in_gate(std::nullopt, [&] {
      const ScopeGuard drawing = slabs_.DrawOn(std::move(room));
      suspension_.Restore();
      room = slabs_.TakeRoom();
    });
  });
  return room;
}

void Group::Rebind(Transport transport) {
  const MutexLock lock(OwnMutex());
  AwaitOpenToMeet(true);
  const Slabs::Source& source = slabs_.source();
  WhileBusy([&] {
    placement_.Rebind(ExchangeOver(std::move(transport), source.group),
                      source.session ? source.session->daemon_id() : 0);
  });
}

commpool_allocator Group::Allocator() {
  const MutexLock lock(OwnMutex());
  CheckOpen();
  if (!gpu_) throw Failure(Code::kUnsupported, "only a group on a GPU has a segment allocator");
  if (!segments_) segments_ = std::make_shared<Segments>(slabs_.source(), registrar_.mode());
  return segments_->Open();
}

void Group::Close(bool deregister) {
  if (!fork_guard.IsHere()) return;  // So that a child can leave a `with` block.
  const MutexLock lock(mutex_);
  if (in_call()) {
    closing_ = true;
    const bool from_inside = gate_.is_mine() || meeting_.is_mine();
    if (from_inside || !deregister) {
      Abandon();
      const auto has_ended = [this] {
        const MutexLock asking(mutex_);
        return !in_call();
      };
      if (!from_inside) mutex_.Unlocked([&] { PollUntil(Gate::kBriefWait, has_ended); });
      return;
    }
    try {
      while (in_call()) (gate_.busy() ? gate_ : meeting_).Await(mutex_);
    } catch (const Failure&) {
      Abandon();
      throw;
    }
  }
  closing_ = false;
  try {
    if (deregister && !closed) RefuseInCapture("close");
  } catch (const Failure& failure) {
    if (failure.code() != Code::kInternal) throw;  // A GPU that has gone captures nothing.
  }
  Shut(deregister);
  std::ignore = ReturnEmptySlabs();
}

void Group::Destroy() noexcept {
  if (!fork_guard.IsHere() || Exiting()) return;
  {
    const MutexLock lock(mutex_);
    destroyed_ = true;
    Abandon();
    // If it is busy, it is giving back the slab of a buffer that outlived it, and frees itself
    // after that. Or the process is exiting, from inside a call or beside one, and must not wait
    // for it.
    if (in_call() || !ReturnEmptySlabs()) return;
  }
  delete this;
}

commpool_stats Group::Stats() {
  const MutexLock lock(OwnMutex());
  commpool_stats stats = gate_.busy() ? stats_before_busy_ : CountStats();
  if (graphs_) stats.pinned_buffers += graphs_->pinned();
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
  const auto& entries = gate_.busy() ? plan_before_busy_ : allocator_.plan().entries();
  return entries ? *entries : std::vector<Plan::Entry>();
}

void Group::AwaitOpen(Seconds* timeout) {
  gate_.Await(mutex_, timeout);
  CheckOpen();
}

void Group::AwaitOpenToMeet(bool meets, Seconds* timeout) {
  for (AwaitOpen(timeout); IsBehindMeeting(meets); AwaitOpen(timeout))
    meeting_.Await(mutex_, timeout);
}

void Group::CheckOpen() const {
  if (closed.load(std::memory_order_relaxed) || closing_.load(std::memory_order_relaxed)) {
    throw Failure(Code::kFailedPrecondition, "group ", name_, " is closed");
  }
}

void Group::WhileBusy(const std::function<void()>& work) {
  gate_.Enter();
  stats_before_busy_ = CountStats();
  plan_before_busy_ = allocator_.plan().entries();
  const std::exception_ptr failure = RunUnlocked(work);
  slabs_.Freeze(false);
  suspended_ = suspension_.suspended();
  gate_.Leave();
  for (Buffer* buffer : queued_) GiveBack(*buffer);
  queued_.clear();
  if (left_to_abandon_) Abandon();
  if (failure) std::rethrow_exception(failure);
}

void Group::WhileMeeting(Seconds timeout, const std::function<void()>& work) {
  meeting_.Enter();
  const std::exception_ptr failure = RunUnlocked([&] {
    const ScopeGuard wait = meeting_.NoteWait(timeout);
    work();
  });
  meeting_.Leave();
  if (left_to_abandon_) Abandon();
  if (failure) std::rethrow_exception(failure);
}

std::exception_ptr Group::RunUnlocked(const std::function<void()>& work) {
  try {
    mutex_.Unlocked([&] {
      const Closable closable(closing_, "the group");
      const RelaxedCapture relaxed(gpu_.has_value());
      work();
    });
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

void Group::RefuseInCapture(const char* call) {
  if (streams_ && streams_->AnyCapturing()) {
    throw Failure(Code::kUnsupported, "cannot ", call, " while a stream of group ", name_,
                  " is capturing a CUDA graph");
  }
  if (graphs_) graphs_->SwitchTo(StreamOrder::kNoCapture);
}

void Group::GiveBack(Buffer& buffer) noexcept {
  COMMPOOL_DCHECK(!gate_.busy());
  if (!graphs_) {
    allocator_.Release(buffer.allocation);
  } else if (!graphs_->Release(buffer, closed)) {
    return;
  }
  buffer.next_unused = std::exchange(unused_, &buffer);
}

void Group::Shut(bool deregister) {
  if (closed.exchange(true)) return;
  if (segments_) segments_->Close();
  if (graphs_) {
    // NCCL has its users destroy their graphs before they deregister.
    for (Buffer* buffer : graphs_->Close(/*unpin=*/deregister)) GiveBack(*buffer);
    graphs_->OrderLive();  // Deregistering must wait for that work too.
  }
  suspension_.ForgetSlabs();
  WhileBusy([&] { provisioner_.Close(deregister); });
}

// Or has the calls in progress do so as they end. Work may still be running on slabs that this
// cannot give back, so they stay until the process ends.
void Group::Abandon() noexcept {
  left_to_abandon_ = in_call();
  if (left_to_abandon_) return;
  Quietly([&]() COMMPOOL_WHILE_LOCKED { Shut(/*deregister=*/false); });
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
