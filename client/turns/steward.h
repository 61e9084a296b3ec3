// The thread that decides when a job pauses, pauses it, and takes its turn again.
#pragma once

#include <optional>

#include "client/turns/gate.h"
#include "client/turns/memory.h"
#include "client/turns/script.h"

namespace commpool::turns {

// It never needs Python's lock or torch's, since a thread may wait at the gate with either. The
// stewards of a job's ranks go in step: each tells the others what it sees, and all decide alike.
class Steward {
 public:
  Steward(Ranks& ranks, Memory& memory, Script& script);

  // Returns once the process is exiting.
  void Run();

  // For a job of one, from outside the gate. The job waits for `size` more with its own memory lent
  // out, so that two which grow cannot block each other. `attempt` then runs on this thread, with
  // the gate still closed. Returns whether it has succeeded.
  bool RetryAfterPause(int device, Bytes size, const std::function<bool()>& attempt);

  // The GPU of a rank, or -1 until the gate has closed for its first take.
  int device() const { return device_; }

  // Says whom the job waits for, the first time only. `error` is that of a wait which ran out.
  void NoteWait(std::string error);
  void AddWait(Seconds time) { waited_ += time.count(); }
  // Stops the thread, and says what the turns have cost.
  void Finish();

  // Threads that are waiting for room inside the gate.
  std::atomic<int> growing{0};

 private:
  // What one rank sees, or all of them.
  struct View {
    std::uint64_t steps = 0;  // The most.
    // On any rank.
    bool wanted = false;
    bool over = false;  // Its slice.
    bool busy = false;
    bool awaited = false;
    bool overdue = false;
    // On all.
    bool still = true;
    bool succeeded = true;
  };
  struct Growth {
    int device;
    Bytes size;
    std::atomic<bool> offered = false;  // The room is there, and the steward awaits an attempt.
    std::atomic<bool> succeeded = false;
  };

  void Sleep(Seconds limit);
  void Wake();
  View Agree(const View& mine);
  void GoOnAlone();
  void Watch();
  bool Pause();
  bool Drain();
  commpool_status Resume(Memory::Room room);
  void Grow(Growth& growth);
  void Reopen();

  Gate& gate_ = Gate::Get();
  Ranks& ranks_;
  Memory& memory_;
  Script& script_;
  const std::optional<Seconds> fixed_slice_;
  std::atomic<int> device_ = -1;
  bool deserted_ = false;  // Another rank has ended.
  // The first take that has to wait is given a timeout, since its error names the holders.
  bool has_waited_ = false;
  bool paused_ = false;
  bool due_ = false;
  Seconds due_at_{};
  Seconds active_at_ = Now();
  Seconds slice_end_{};
  Seconds pause_time_{};
  Seconds patience_;
  std::optional<Seconds> stopped_at_;

  Mutex sleep_;
  CondVar woken_;
  Mutex one_growth_;
  std::atomic<Growth*> growth_ = nullptr;
  std::atomic<bool> said_wait_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<double> waited_ = 0;
  std::atomic<Bytes> moved_ = 0;
  std::atomic<std::uint64_t> pauses_ = 0;
};

}  // namespace commpool::turns
