// The daemon's log, on standard error.
#pragma once

#include <string>
#include <string_view>

#include "common/failure.h"

namespace commpool::daemon {

enum class Level { kDebug, kInfo, kWarning, kError };

// While one exists, a thread of its own writes the log, so that a slow reader of standard error
// loses old lines and stalls no lease.
class Logging {
 public:
  // `level` is "debug", "info", "warning" or "error".
  explicit Logging(const std::string& level);
  Logging(const Logging&) = delete;
  ~Logging();
};

void SetLogLevel(const std::string& level);
bool LogEnabled(Level level);

// Escapes control characters, so that no label can forge a line.
void LogLine(Level level, std::string_view line);

template <typename... Parts>
void Log(Level level, const Parts&... parts) {
  if (LogEnabled(level)) LogLine(level, Cat(parts...));
}

}  // namespace commpool::daemon
