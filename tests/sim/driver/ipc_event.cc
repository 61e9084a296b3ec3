#include "tests/sim/driver/ipc_event.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "tests/sim/driver/core.h"

namespace commpool::sim {

// Records are numbered from 1.
struct EventSlot {
  std::atomic<std::uint64_t> recorded;
  std::atomic<std::uint64_t> awaited;
  std::atomic<std::uint64_t> completed;
  std::atomic<pid_t> recorder;
};

namespace {

// A process keeps all its events in one sparse file, since torch makes one for each tensor that it
// shares. No slot is used twice.
constexpr std::size_t kEventSlots = 1 << 22;
constexpr std::size_t kEventFileBytes = kEventSlots * sizeof(EventSlot);

struct QueuedRecord {
  const EventSlot* slot;
  std::uint64_t number;
  Marker marker;
};

struct IpcEvents {
  Fd own_file;
  std::uint64_t slots_used = 0;
  std::map<std::pair<pid_t, ino_t>, EventSlot*> files;  // They stay mapped.
  std::vector<QueuedRecord> queued;
  bool helping = false;
  bool exiting = false;
};

IpcEvents& TheIpcEvents() { return Immortal<IpcEvents>(); }

EventSlot* SlotOf(const IpcName& name, const Fd& file) {
  Require(name.index < kEventSlots, CUDA_ERROR_OUT_OF_MEMORY, "too many interprocess events");
  EventSlot*& slots = TheIpcEvents().files[{name.pid, name.inode}];
  if (slots == nullptr) {
    void* data =
        ::mmap(nullptr, kEventFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (data == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    slots = static_cast<EventSlot*>(data);
  }
  return slots + name.index;
}

void RaiseTo(std::atomic<std::uint64_t>& count, std::uint64_t least) {
  for (std::uint64_t old = count; old < least && !count.compare_exchange_weak(old, least);) {
  }
}

// Unlike kill(), this sees that a process has ended before its parent has reaped it.
bool IsRunning(pid_t pid) { return ::access(Cat("/proc/", pid, "/exe").c_str(), F_OK) == 0; }

// Once one record is awaited all are run, so that a reader of many tensors waits here only once.
void HelpWaitingProcesses() {
  IpcEvents& events = TheIpcEvents();
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    const std::lock_guard lock(Lock());
    std::erase_if(events.queued, [](const auto& record) { return record.marker.Passed(); });
    events.helping = !events.queued.empty() && !events.exiting;
    if (!events.helping) return;
    const auto awaited = [](const auto& record) { return record.slot->awaited >= record.number; };
    if (std::ranges::none_of(events.queued, awaited)) continue;
    for (const QueuedRecord& record : events.queued) Advance(record.marker);
  }
}

// No kernel may run while torch is being torn down.
void StopHelping() {
  const std::lock_guard lock(Lock());
  TheIpcEvents().exiting = true;
}

void OfferToOthers(QueuedRecord record) {
  [[maybe_unused]] static const int stops = std::atexit(StopHelping);
  TheIpcEvents().queued.push_back(std::move(record));
  if (!std::exchange(TheIpcEvents().helping, true)) std::thread(HelpWaitingProcesses).detach();
}

}  // namespace

IpcEvent::IpcEvent() {
  IpcEvents& events = TheIpcEvents();
  if (!events.own_file) {
    Fd file(CheckErrno(::memfd_create("simulated-events", MFD_CLOEXEC), "memfd_create"));
    CheckErrno(::ftruncate(file.get(), kEventFileBytes), "ftruncate");
    events.own_file = std::move(file);
  }
  name_ = IpcName::Of(events.own_file.get(), events.slots_used++);
  slot_ = SlotOf(name_, events.own_file);
}

IpcEvent::IpcEvent(const IpcName& name) : name_(name), slot_(SlotOf(name, name.Open())) {}

Work IpcEvent::Record() {
  slot_->recorder = ::getpid();
  known_records_ = ++slot_->recorded;
  Work work;
  work.run = [slot = slot_, number = known_records_] {
    RaiseTo(slot->completed, number);
    return true;
  };
  work.queued = [slot = slot_, number = known_records_](const Marker& marker) {
    OfferToOthers({slot, number, marker});
  };
  return work;
}

std::optional<Marker> IpcEvent::TakeNewRecord() {
  const std::uint64_t number = slot_->recorded;
  if (std::exchange(known_records_, number) == number) return std::nullopt;
  if (slot_->completed >= number) return Marker();
  const auto run = [slot = slot_, number, recorder = slot_->recorder.load()] {
    RaiseTo(slot->awaited, number);
    return slot->completed >= number || !IsRunning(recorder);
  };
  return Push(std::make_shared<Queue>(), Work{.run = run});
}

}  // namespace commpool::sim
