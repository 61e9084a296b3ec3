// The daemon's log: on standard error or, where that is the journal, in it with fields.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "common/failure.h"

namespace commpool::daemon {

enum class Level { kDebug, kInfo, kWarning, kError };

// While one exists, a thread of its own writes the log, so that a slow reader loses lines and
// stalls no lease. The log then says how many.
class Logging {
 public:
  // `level` is "debug", "info", "warning" or "error".
  explicit Logging(const std::string& level);
  Logging(const Logging&) = delete;
  ~Logging();

 private:
  std::jthread writer_;
};

void SetLogLevel(const std::string& level);
bool LogEnabled(Level level);
std::uint64_t LostLogLines();

// Control characters in any of it are escaped, so that no label can forge a line or a field.
struct LogEntry {
  std::string message;
  std::vector<std::pair<const char*, std::string>> fields;  // An empty one is left out.
};

// Calls `compose` later and on the log's thread, so it must own what it uses.
void LogLater(Level level, std::function<LogEntry()> compose);

template <typename... Parts>
void Log(Level level, const Parts&... parts) {
  if (LogEnabled(level)) LogLater(level, [line = Cat(parts...)] { return LogEntry{line}; });
}

}  // namespace commpool::daemon
