#include "client/turns/steward.h"

#include <algorithm>
#include <iomanip>

namespace commpool::turns {
namespace {

constexpr Seconds kTick{0.05};
constexpr Seconds kShortTick{0.002};  // While a pause or its end is near.
// Switches take under 5% of the time. The least slice pays for the part that a job cannot time.
constexpr Seconds kLeastSlice{3};
constexpr int kSlicesPerSwitch = 19;
constexpr Seconds kIdle{1};
constexpr Seconds kGrace{10};  // To reach a safe point.
constexpr Seconds kLeastPatience{1};
constexpr Seconds kMostPatience{60};
constexpr Seconds kAnswerTime{0.5};
constexpr Seconds kHeartbeat{1};    // A slice that is shorter cannot wait for one.
constexpr Seconds kQuietWait{0.5};  // A shorter wait is not mentioned.

std::optional<Seconds> FixedSlice() {
  const std::string text = Environment("COMMPOOL_TURNS_SLICE");
  if (text.empty()) return std::nullopt;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end == '\0' && seconds >= 0) return Seconds(seconds);
  Refuse("COMMPOOL_TURNS_SLICE is \"", text, "\", and must be a number of seconds");
}

void Synchronize(int ordinal) {
  int device = 0;
  void* context = nullptr;
  if (CallDriver("cuDeviceGet", &device, ordinal) != 0) return;
  if (CallDriver("cuDevicePrimaryCtxRetain", &context, device) != 0) return;
  CallDriver("cuCtxPushCurrent_v2", context);
  CallDriver("cuCtxSynchronize");  // The release waits too, and reports a failure.
  CallDriver("cuCtxPopCurrent_v2", &context);
  CallDriver("cuDevicePrimaryCtxRelease_v2", device);
}

int DeviceOfRank(int rank) {
  int count = 0;
  if (::dlopen("libcuda.so.1", RTLD_NOW) == nullptr || CallDriver("cuInit", 0) != 0 ||
      CallDriver("cuDeviceGetCount", &count) != 0 || count == 0) {
    Refuse("rank ", rank, " has no GPU, and the other ranks do");
  }
  return rank % count;
}

}  // namespace

Steward::Steward(Ranks& ranks, Memory& memory, Script& script)
    : ranks_(ranks),
      memory_(memory),
      script_(script),
      fixed_slice_(FixedSlice()),
      slice_end_(Now() + fixed_slice_.value_or(kLeastSlice)),
      patience_(kLeastPatience) {}

void Steward::Run() {
  const OwnCalls own([this] { return gate_.abandoned() || (!deserted_ && ranks_.AnyHasEnded()); });
  PollFor(kForEver, [this] { return ranks_.started() || gate_.abandoned(); });
  if (ranks_.size() > 1 && !gate_.abandoned()) {
    gate_.Close();
    device_ = DeviceOfRank(ranks_.rank());
    if (!memory_.Join(ranks_, device_)) GoOnAlone();
    Resume({});
    Reopen();
  }
  while (!gate_.abandoned()) {
    if (Growth* growth = growth_) {
      Grow(*growth);
    } else if (!paused_) {
      Watch();
    } else if (Agree({.awaited = gate_.awaited()}).awaited && Resume({}) == COMMPOOL_OK) {
      Reopen();
    }
    const bool soon = due_ || (fixed_slice_ && *fixed_slice_ < kTick);
    if (paused_) {
      PollFor(kTick, [this] { return growth_ != nullptr || gate_.abandoned() || gate_.awaited(); });
    } else {
      Sleep(soon ? kShortTick : kTick);
    }
  }
  script_.StopAfter(0);
  ended_ = true;
}

void Steward::Sleep(Seconds limit) {
  const MutexLock lock(sleep_);
  if (growth_ == nullptr && !gate_.abandoned()) woken_.WaitFor(sleep_, limit);
}

void Steward::Wake() {
  const MutexLock lock(sleep_);
  woken_.NotifyOne();
}

Steward::View Steward::Agree(const View& mine) {
  std::vector<View> views(ranks_.size());
  if (!deserted_ && !ranks_.Exchange(&mine, sizeof mine, views.data())) GoOnAlone();
  if (deserted_) return {.awaited = mine.awaited, .succeeded = false};
  View all;
  for (const View& view : views) {
    all.steps = std::max(all.steps, view.steps);
    all.wanted |= view.wanted;
    all.over |= view.over;
    all.busy |= view.busy;
    all.awaited |= view.awaited;
    all.overdue |= view.overdue;
    all.still &= view.still;
    all.succeeded &= view.succeeded;
  }
  return all;
}

// The job is about to end, so this rank keeps its turn once it has it.
void Steward::GoOnAlone() {
  deserted_ = true;
  memory_.Part();
}

void Steward::Watch() {
  const Seconds now = Now();
  if (gate_.TakeActivity()) active_at_ = now;
  if (!script_.stopped()) {
    stopped_at_.reset();
  } else if (!stopped_at_) {
    stopped_at_ = now;
  }
  // A rank that has stopped may be what keeps another from its own safe point.
  const bool overdue = now - due_at_ > std::min(kGrace, fixed_slice_.value_or(kGrace) * 5) ||
                       now - stopped_at_.value_or(now) > patience_;
  const bool over = now >= slice_end_;
  const bool idle = now - active_at_ > kIdle;
  const bool ask =
      (over || idle) && (fixed_slice_.value_or(kHeartbeat) < kHeartbeat || memory_.MayBeWanted());
  const View all = Agree({.steps = script_.steps(),
                          .wanted = ask && memory_.IsWanted(),
                          .over = over,
                          .busy = gate_.captures > 0 || growing > 0,
                          .overdue = due_ && overdue,
                          .still = script_.stopped() || idle});
  const bool due = all.wanted && (all.over || all.still) && !all.busy;
  if (std::exchange(due_, due) != due) {
    due_at_ = now;
    script_.StopAfter(due ? all.steps + 1 : 0);
  }
  if (due && (all.still || all.overdue) && !Pause()) {
    Reopen();
    slice_end_ = Now() + patience_ / 2;
  }
}

// An attempt. Work that is queued may be waiting for a call that the gate has stopped, here or on
// another rank, and then the only way on is to open it again.
bool Steward::Pause() {
  gate_.Close();
  const bool drained = Agree({.succeeded = Drain()}).succeeded;
  patience_ = drained ? kLeastPatience : std::min(2 * patience_, kMostPatience);
  const Seconds start = Now();
  if (drained) {
    paused_ = true;  // If the release fails, a take puts that right.
    if (memory_.Release(script_.AskForDeadBlocks(kAnswerTime)) != COMMPOOL_OK)
      Say("cannot give up the GPU: ", Lib().commpool_last_error());
    ++pauses_;
  }
  pause_time_ = Now() - start;
  due_ = false;
  script_.StopAfter(0);
  return drained;
}

bool Steward::Drain() {
  const auto drained = [this] { return gate_.empty() && gate_.drains == 0; };
  if (!PollFor(patience_, drained) || gate_.captures > 0) return false;
  ++gate_.drains;
  std::thread([devices = memory_.Devices()] {  // The driver's wait has no timeout.
    std::ranges::for_each(devices, Synchronize);
    --Gate::Get().drains;
  })
      .detach();
  return PollFor(patience_, drained);
}

// Fails only if `room` cannot be had, or the process is exiting.
commpool_status Steward::Resume(Memory::Room room) {
  const Seconds start = Now();
  for (std::string said; !gate_.abandoned();) {
    const commpool_status status = memory_.Take(room, has_waited_ ? kForEver : kQuietWait);
    if (status == COMMPOOL_OK) {
      paused_ = false;
      moved_ += memory_.copied();
      AddWait(Now() - start);
      return status;
    }
    const std::string error = LastCause();
    if (gate_.abandoned()) break;
    if (!deserted_ && ranks_.AnyHasEnded()) {
      GoOnAlone();
    } else if (status == COMMPOOL_OUT_OF_MEMORY && room.size > 0) {
      return status;
    } else if (status == COMMPOOL_FAILED_PRECONDITION && room.size > 0) {
      Say(Lib().commpool_last_error());  // The host pool is too small.
      return status;
    } else if (!std::exchange(has_waited_, true) && status == COMMPOOL_TIMEOUT) {
      NoteWait(error);
    } else {
      if (std::exchange(said, error) != error)
        Say("cannot have the GPU yet, and will try again: ", error);
      std::this_thread::sleep_for(kQuietWait);
    }
  }
  return COMMPOOL_UNAVAILABLE;
}

void Steward::Reopen() {
  if (gate_.abandoned()) return;
  const Seconds cost = pause_time_ + memory_.copy_time();
  active_at_ = Now();
  slice_end_ = active_at_ + fixed_slice_.value_or(kLeastSlice + kSlicesPerSwitch * cost);
  gate_.Open();
}

// The GPU also holds what nobody has leased. So if the room is not enough, the job asks for the
// whole pool, which is all that it would have had alone.
void Steward::Grow(Growth& growth) {
  const Memory::Room whole{growth.device, COMMPOOL_WHOLE_POOL};
  for (const Memory::Room room : {memory_.RoomFor(growth.device, growth.size), whole}) {
    if (!paused_ && !Pause()) {
      Reopen();
      std::this_thread::sleep_for(kTick);
      return;
    }
    const commpool_status status = Resume(room);
    if (status == COMMPOOL_OUT_OF_MEMORY) continue;
    if (status != COMMPOOL_OK) break;
    growth.offered = true;
    PollFor(kForEver, [&] { return !growth.offered; });
    memory_.GiveUpRoom();
    if (growth.succeeded) break;
  }
  if (!paused_ || Resume({}) == COMMPOOL_OK) Reopen();
  growth_ = nullptr;
}

bool Steward::RetryAfterPause(int device, Bytes size, const std::function<bool()>& attempt) {
  const MutexLock lock(one_growth_);
  Growth growth{device, size};
  growth_ = &growth;
  Wake();
  for (;;) {
    PollFor(kForEver, [&] { return growth.offered || growth_ == nullptr || ended_; });
    if (!growth.offered) return growth.succeeded;
    growth.succeeded = attempt();
    growth.offered = false;
  }
}

void Steward::NoteWait(std::string error) {
  if (said_wait_.exchange(true)) return;
  constexpr std::string_view kLead = "timed out waiting for ";
  if (const std::size_t lead = error.rfind(kLead); lead != std::string::npos)
    error.replace(0, lead + kLead.size(), "it needs ");
  Say("waiting for a turn on the GPU: ", error);
}

void Steward::Finish() {
  gate_.Abandon();
  Wake();
  PollFor(kLeastSlice, [this] { return ended_.load(); });
  if (pauses_ == 0 && !said_wait_) return;
  Say(ranks_.size() > 1 ? Cat("rank ", ranks_.rank()) : "this job", " paused ", pauses_.load(),
      pauses_ == 1 ? " time" : " times", ", waited ", std::fixed, std::setprecision(1),
      waited_.load(), " s for its turns, and moved ", FormatBytes(moved_),
      " to the host and back.");
}

}  // namespace commpool::turns
