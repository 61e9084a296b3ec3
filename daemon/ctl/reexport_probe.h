// Asks the driver whether GPU memory that came from another process can be exported again, as NCCL
// must to register it. The other process is a child, so the probe needs no daemon and no room in a
// pool. Neither side creates a CUDA context, which could take a running job's last memory.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "common/posix.h"

namespace commpool::daemon::ctl {

class ReexportProbe {
 public:
  // Starts the child, which creates one granule on cuda:0.
  // REQUIRES: this process has one thread, and has not used CUDA.
  ReexportProbe();
  ReexportProbe(const ReexportProbe&) = delete;
  ~ReexportProbe();

  // False if the driver hung or crashed the child, as it then would this process.
  bool WaitForChild();

  // The driver's refusal, or nullopt if it agreed. Throws if an earlier step fails.
  // REQUIRES: WaitForChild() returned true.
  std::optional<std::string> Run() const;

 private:
  Fd socket_;
  pid_t child_;
  Fd memory_;
  std::string trouble_;  // Why there is no memory_: a Code in one byte, then the message.
};

}  // namespace commpool::daemon::ctl
