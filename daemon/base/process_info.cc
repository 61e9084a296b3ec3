#include "daemon/base/process_info.h"

#include <absl/strings/str_split.h>

#include <ctime>

#include "daemon/base/files.h"
#include "daemon/base/text.h"

namespace commpool::daemon {

namespace {

constexpr std::uint64_t kTicksInSecond = 100;  // USER_HZ, which is a part of Linux's ABI.

struct Stat {
  std::string command;
  std::uint64_t start_time;
  bool ended;
};

std::optional<Stat> ReadStat(int pid) {
  const std::string text = ReadFile(Cat("/proc/", pid, "/stat")).value_or("");
  if (text.empty()) return std::nullopt;
  // The second field is the program's name in parentheses, and can hold anything.
  const std::size_t name = text.find('(') + 1;
  const std::size_t close = text.rfind(')');
  const std::vector<std::string> fields = absl::StrSplit(text.substr(close + 2), ' ');
  constexpr std::size_t kState = 0, kThreads = 17, kStartTime = 19;
  if (fields.size() <= kStartTime) throw Failure(Code::kInternal, "cannot parse /proc/PID/stat");
  // A main thread that has exited shows as a zombie while the others run.
  const bool last_thread = fields[kThreads] == "0" || fields[kThreads] == "1";
  return Stat{text.substr(name, close - name), std::stoull(fields[kStartTime]),
              fields[kState] == "X" || (fields[kState] == "Z" && last_thread)};
}

}  // namespace

std::optional<std::uint64_t> StartTime(int pid) {
  const std::optional<Stat> stat = ReadStat(pid);
  return stat && !stat->ended ? std::optional(stat->start_time) : std::nullopt;
}

std::optional<ProcessInfo> DescribeProcess(int pid) {
  const std::optional<Stat> stat = ReadStat(pid);
  const std::string status = ReadFile(Cat("/proc/", pid, "/status")).value_or("");
  const std::size_t uid = status.find("\nUid:");
  if (!stat || uid == std::string::npos) return std::nullopt;
  return ProcessInfo{
      Printable(stat->command), static_cast<std::uint32_t>(std::stoul(status.substr(uid + 5))),
      std::chrono::milliseconds((std::max(Uptime(), stat->start_time) - stat->start_time) * 1000 /
                                kTicksInSecond)};
}

std::uint64_t Uptime() {
  timespec boot{};
  ::clock_gettime(CLOCK_BOOTTIME, &boot);
  return boot.tv_sec * kTicksInSecond + boot.tv_nsec * kTicksInSecond / 1'000'000'000;
}

}  // namespace commpool::daemon
