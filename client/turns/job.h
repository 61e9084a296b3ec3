// This process, as a job that takes turns or as one rank of such a job.
#pragma once

#include "client/turns/steward.h"

namespace commpool::turns {

// It is never destroyed, since its threads run until the process ends. A forked child has none.
class Job {
 public:
  // Makes it, the first time. That touches neither CUDA nor the daemon.
  static Job& Get();
  static Job* IfAny();

  enum class Outcome { kAllocated, kOutOfMemory, kNotServed };
  Outcome Allocate(int device, Bytes size, void** pointer);

  // For a call of the driver that has found the card full, from outside the gate. These make room
  // and call `attempt`, until it succeeds or there is no more room to be had. The second is for a
  // call that needs none of the job's memory, and so need not wait for its turn.
  void RetryInTurn(int device, const std::function<bool()>& attempt);
  void RetryWithBallast(int device, const std::function<bool()>& attempt);

  Ranks ranks;
  Memory memory;
  Script script;

 private:
  Job();
  void StartSteward();
  bool CanPauseToWait() const { return ranks.size() == 1 && Gate::Get().captures == 0; }
  commpool_status AwaitRoom(const std::function<commpool_status(Seconds timeout)>& ask);

  Steward steward_{ranks, memory, script};
  std::once_flag steward_started_;
  std::once_flag first_allocation_;
  std::once_flag other_gpu_;
  std::once_flag daemon_away_;
};

}  // namespace commpool::turns
