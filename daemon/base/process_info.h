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

// Nullopt if there is no such process, or /proc hides it. Throws if that cannot be told now.
std::optional<ProcessInfo> DescribeProcess(int pid);

}  // namespace commpool::daemon
