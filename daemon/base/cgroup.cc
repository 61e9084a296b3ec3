#include "daemon/base/cgroup.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <string>
#include <vector>

#include "daemon/base/files.h"

namespace commpool::daemon {

std::optional<Bytes> SharedMemoryLimit(const std::filesystem::path& root) {
  std::optional<Bytes> lowest;
  const std::string lines = ReadFile(root / "proc/self/cgroup").value_or("");
  for (const auto line : absl::StrSplit(lines, '\n')) {
    // The hierarchy's number, its controllers and the path. Version 2 names no controller.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    const char* file = fields[1].empty() ? "memory.max" : "memory.limit_in_bytes";
    std::filesystem::path group = std::filesystem::path(fields[2]).relative_path();
    const std::filesystem::path top = root / "sys/fs/cgroup" / fields[1];
    if (std::ranges::count(ReadFile(top / group / "cgroup.procs").value_or(""), '\n') == 1)
      continue;
    for (;; group = group.parent_path()) {
      const auto text = ReadFile(top / group / file);
      if (Bytes limit = 0; text && absl::SimpleAtoi(*text, &limit))
        lowest = std::min(limit, lowest.value_or(limit));
      if (group.empty()) break;
    }
  }
  return lowest;
}

}  // namespace commpool::daemon
