#include "daemon/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/ostream_sink.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

// The place in the source would always be this file.
#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

#include <array>
#include <atomic>
#include <climits>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <sstream>

#include "common/mutex.h"
#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

// Enough for the death of a process with 10,000 leases, each of which expires and then ends.
constexpr std::size_t kQueuedLines = 32'768;
// So that a flood of grants leaves room for what went wrong.
constexpr std::size_t kRoomForWarnings = 1024;
// Waking the writer for each line would cost a lease call a system call, so it rests between runs.
constexpr std::chrono::milliseconds kRest(5);

struct Line {
  Level level;
  std::chrono::system_clock::time_point time;
  std::function<LogEntry()> compose;
};

struct Backlog {
  Mutex mutex;
  std::condition_variable_any filled;
  std::deque<Line> lines COMMPOOL_GUARDED_BY(mutex);
  std::atomic<std::uint64_t> lost = 0;
};

// Never destroyed: gRPC's threads may log while the process exits.
Backlog& TheBacklog() {
  static auto* const backlog = new Backlog;
  return *backlog;
}

std::atomic<spdlog::level::level_enum> least_level = spdlog::level::off;

spdlog::level::level_enum ToSpdlog(Level level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels.at(static_cast<std::size_t>(level));
}

// The variable alone may have been inherited by a daemon whose standard error goes elsewhere.
bool StderrIsJournal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat file{};
  return stream != nullptr && ::fstat(STDERR_FILENO, &file) == 0 &&
         Cat(file.st_dev, ":", file.st_ino) == stream;
}

void SendToJournal(Level level, const LogEntry& entry) {
  constexpr std::array kPriorities = {LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERR};
  std::vector<std::string> fields = {
      "MESSAGE=" + Printable(entry.message), "SYSLOG_IDENTIFIER=commpoold",
      Cat("PRIORITY=", kPriorities.at(static_cast<std::size_t>(level)))};
  for (const auto& [name, value] : entry.fields) {
    if (!value.empty()) fields.push_back(std::string(name) + "=" + Printable(value));
  }
  std::vector<iovec> parts;
  parts.reserve(fields.size());
  for (std::string& field : fields) parts.push_back({field.data(), field.size()});
  if (::sd_journal_sendv(parts.data(), static_cast<int>(parts.size())) < 0) ++TheBacklog().lost;
}

// Waits for lines, and returns none only once `stop` is asked for.
std::deque<Line> TakeLines(const std::stop_token& stop) {
  Backlog& backlog = TheBacklog();
  const MutexLock lock(backlog.mutex);
  backlog.filled.wait(backlog.mutex, stop,
                      [&]() COMMPOOL_WHILE_LOCKED { return !backlog.lines.empty(); });
  return std::exchange(backlog.lines, {});
}

void WriteUntil(const std::stop_token& stop) {
  const bool journal = StderrIsJournal();
  // One write for many lines, of a size that a pipe keeps whole.
  constexpr std::streamoff kEnough = PIPE_BUF / 2;
  std::ostringstream text;
  const auto flush = [&text] {
    std::cerr << std::move(text).str();
    std::cerr.clear();  // A disk that was full may have room later.
  };
  spdlog::logger stream("commpoold", std::make_shared<spdlog::sinks::ostream_sink_st>(text));
  stream.set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  stream.set_level(spdlog::level::debug);
  const auto write = [&](const Line& line) {
    const LogEntry entry = line.compose();
    if (journal) return SendToJournal(line.level, entry);
    stream.log(line.time, {}, ToSpdlog(line.level), Printable(entry.message));
    if (text.tellp() >= kEnough) flush();
  };

  std::uint64_t reported = 0;
  for (std::deque<Line> lines; !(lines = TakeLines(stop)).empty(); lines.clear()) {
    for (const Line& line : lines) write(line);
    if (const std::uint64_t lost = LostLogLines() - reported) {
      reported += lost;
      write({Level::kWarning, std::chrono::system_clock::now(), [lost] {
               return LogEntry{Cat(lost, " lines of this log were lost: its reader is too slow")};
             }});
    }
    flush();
    if (!stop.stop_requested()) std::this_thread::sleep_for(kRest);
  }
}

}  // namespace

Logging::Logging(const std::string& level) : writer_(WriteUntil) { SetLogLevel(level); }

Logging::~Logging() { least_level = spdlog::level::off; }

void SetLogLevel(const std::string& level) { least_level = spdlog::level::from_str(level); }

bool LogEnabled(Level level) { return ToSpdlog(level) >= least_level; }

std::uint64_t LostLogLines() { return TheBacklog().lost; }

void LogLater(Level level, std::function<LogEntry()> compose) {
  if (!LogEnabled(level)) return;
  Backlog& backlog = TheBacklog();
  {
    const MutexLock lock(backlog.mutex);
    if (backlog.lines.size() >= kQueuedLines + (level >= Level::kWarning ? kRoomForWarnings : 0)) {
      ++backlog.lost;
      return;
    }
    backlog.lines.push_back({level, std::chrono::system_clock::now(), std::move(compose)});
  }
  backlog.filled.notify_one();
}

}  // namespace commpool::daemon
