#include "daemon/config/config.h"

#include <algorithm>
#include <array>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

// Below this, ordinary scheduling delays would expire healthy holders.
constexpr std::chrono::milliseconds kShortestTtl(50);

std::string CheckedDuration(std::string_view text) {
  ParseDuration(text);
  return std::string(text);
}

std::string CheckedTtl(std::string_view text) {
  ParseAtLeast(text, kShortestTtl);
  return std::string(text);
}

std::string CheckedDir(std::string_view text) {
  if (text.starts_with('~') || text.find('\0') != std::string_view::npos) {
    throw Failure(
        Code::kInvalidArgument, Quoted(text),
        " is not a directory's path: expected one in full, with no ~, as in /run/commpool");
  }
  return std::string(text);
}

std::string CheckedLevel(std::string_view text) {
  std::string level = Folded(text);
  if (level == "warn") return "warning";
  if (level == "debug" || level == "info" || level == "warning" || level == "error") return level;
  throw Failure(Code::kInvalidArgument, Quoted(text),
                " is not a level: expected debug, info, warning or error");
}

constexpr std::array<Setting, 7> kSettings = {{
    {"dir", &Config::dir, "DIR",
     "Where to put the sockets; by default $COMMPOOL_DIR, then /run/commpool", CheckedDir},
    {"host_limit", &Config::host_limit, "SIZE|PERCENT", "The most host memory to lease out",
     CheckedLimit},
    {"gpu_limit", &Config::gpu_limit, "SIZE|PERCENT", "The most memory to lease out on each GPU",
     CheckedLimit},
    {"lease_ttl", &Config::lease_ttl, "DURATION",
     "How long a process may miss heartbeats before its leases are marked expired; at least 50ms",
     CheckedTtl},
    {"warm_for", &Config::warm_for, "DURATION",
     "How long to cache freed host memory; 0 caches none", CheckedDuration},
    {"device_nodes", &Config::device_nodes, "DIR", "Where the GPUs' nvidiaN files are", CheckedDir},
    {"log_level", &Config::log_level, "LEVEL", "One of debug, info, warning and error",
     CheckedLevel},
}};

}  // namespace

std::string Setting::Flag() const {
  std::string flag = Cat("--", key);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

std::span<const Setting> Settings() { return kSettings; }

std::string CheckedLimit(std::string_view text) {
  const Bytes size = ParseLimit(text, kMaxSize);
  // Nobody means a limit of 90 bytes.
  if (size > 0 && size <= 100 && text.find_first_of("bB%") == std::string_view::npos) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " would be ", size,
                  " bytes: expected a unit, as in ", size, "GiB or ", size, "%");
  }
  return std::string(text);
}

}  // namespace commpool::daemon
