// The history as a timeline, in the JSON trace format that Perfetto and chrome://tracing open.
#pragma once

#include <string>

#include "commpool/v1/allocator.pb.h"

namespace commpool::daemon::ctl {

// Each pool is a process there, and each holder has a row in it. Entries that overlap without one
// being inside the other get further rows, since the format has no other way to show them.
// REQUIRES: the entries are in the order of their starts.
std::string Timeline(const v1::ListHistoryResponse& history);

}  // namespace commpool::daemon::ctl
