// How commpoolctl ends. Scripts rely on these numbers; kUsageError, 2, is in daemon/config/flags.h.
#pragma once

#include "common/failure.h"

namespace commpool::daemon::ctl {

inline constexpr int kDone = 0;
inline constexpr int kFailed = 1;  // The daemon is out of reach, or doctor found a problem.
inline constexpr int kRefused = 3;
inline constexpr int kStillHeld = 4;  // `drain --wait` ran out of time.

// The daemon was reached, and what was asked cannot be done. Ends the program with kRefused.
class Refusal : public Failure {
 public:
  using Failure::Failure;
};

}  // namespace commpool::daemon::ctl
