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

  Ranks ranks;
  Memory memory;
  Script script;

 private:
  Job();
  void StartSteward();
  commpool_status AwaitRoom(int device, Bytes size, void** pointer);

  Steward steward_{ranks, memory, script};
  std::once_flag steward_started_;
  std::once_flag first_allocation_;
  std::once_flag other_gpu_;
  std::once_flag daemon_away_;
};

}  // namespace commpool::turns
