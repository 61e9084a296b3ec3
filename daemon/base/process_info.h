// What /proc tells any user about a process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "daemon/base/units.h"

namespace commpool::daemon {

struct ProcessInfo {
  std::string command;  // Printable, and without its arguments, which may be secret.
  std::uint32_t uid = 0;
  Duration age{};
};

// Both give nullopt if there is no such process, or /proc hides it, and throw if that cannot be
// told now. A start time tells a process from a later one with its pid, and a zombie has none.
std::optional<std::uint64_t> StartTime(int pid);
std::optional<ProcessInfo> DescribeProcess(int pid);

// The present, on the clock of those start times.
std::uint64_t Uptime();

}  // namespace commpool::daemon
