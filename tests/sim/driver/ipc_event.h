// What the processes that have an interprocess event share of it.
//
// Work runs only once something waits for it, and only in its own process. So a process that waits
// for another's record says so, and a thread of that other process then runs the work before it.
#pragma once

#include <cstdint>
#include <optional>

#include "tests/sim/driver/ipc.h"
#include "tests/sim/driver/scheduler.h"

namespace commpool::sim {

struct EventSlot;

class IpcEvent {
 public:
  // A new event.
  IpcEvent();
  // One that another process made.
  explicit IpcEvent(const IpcName& name);

  const IpcName& name() const { return name_; }

  // Makes a new record the event's latest. The result must be queued at once.
  Work Record();

  // The marker of the latest record, if that was made elsewhere and has not been taken yet.
  std::optional<Marker> TakeNewRecord();

 private:
  IpcName name_{};
  EventSlot* slot_ = nullptr;
  std::uint64_t known_records_ = 0;
};

}  // namespace commpool::sim
