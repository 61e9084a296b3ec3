#include "daemon/base/process_info.h"

#include <unistd.h>

#include <ctime>
#include <sstream>

#include "daemon/base/files.h"
#include "daemon/base/text.h"

namespace commpool::daemon {

std::optional<ProcessInfo> DescribeProcess(int pid) {
  const std::string stat = ReadFile(Cat("/proc/", pid, "/stat")).value_or("");
  const std::string status = ReadFile(Cat("/proc/", pid, "/status")).value_or("");
  // The second field is the program's name in parentheses, and can hold anything.
  const std::size_t open = stat.find('(');
  const std::size_t close = stat.rfind(')');
  const std::size_t uid = status.find("\nUid:");
  if (close == std::string::npos || uid == std::string::npos) return std::nullopt;

  ProcessInfo info{.command = Printable(stat.substr(open + 1, close - open - 1))};
  std::string word;
  std::istringstream(status.substr(uid)) >> word >> info.uid;
  constexpr int kFieldsBeforeStart = 19;
  std::istringstream fields(stat.substr(close + 1));
  for (int i = 0; i < kFieldsBeforeStart; ++i) fields >> word;
  std::int64_t start = 0;
  fields >> start;
  timespec boot{};
  ::clock_gettime(CLOCK_BOOTTIME, &boot);
  info.age = std::chrono::seconds(boot.tv_sec) + Duration(boot.tv_nsec) -
             std::chrono::milliseconds(start * 1000 / ::sysconf(_SC_CLK_TCK));
  return info;
}

}  // namespace commpool::daemon
