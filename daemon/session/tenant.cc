#include "daemon/session/tenant.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "common/failure.h"
#include "daemon/base/files.h"
#include "daemon/ledger/policy.h"

namespace commpool::daemon {
namespace {

bool ConsistsOf(std::string_view text, std::string_view alphabet) {
  return !text.empty() && text.find_first_not_of(alphabet) == std::string_view::npos;
}

// "job_4242", under /slurm (cgroup v1) or slurmstepd.scope (v2).
std::optional<std::string> SlurmJob(std::string_view part) {
  constexpr std::string_view kPrefix = "job_";
  if (!part.starts_with(kPrefix)) return std::nullopt;
  part.remove_prefix(kPrefix.size());
  if (part.size() > 20 || !ConsistsOf(part, "0123456789")) return std::nullopt;
  return Cat("slurm:", part);
}

// "pod<UID>" from the cgroupfs driver, or "kubepods-burstable-pod<UID>.slice" from systemd's, which
// writes dashes as underscores. A static pod's UID has no dashes.
std::optional<std::string> Pod(std::string_view part) {
  if (part.ends_with(".slice")) {
    part.remove_suffix(std::string_view(".slice").size());
    part.remove_prefix(part.rfind('-') + 1);
  }
  if (!part.starts_with("pod")) return std::nullopt;
  std::string uid(part.substr(3));
  std::ranges::replace(uid, '_', '-');
  if ((uid.size() != 36 && uid.size() != 32) || !ConsistsOf(uid, "0123456789abcdef-")) {
    return std::nullopt;
  }
  return Cat("pod:", uid);
}

}  // namespace

std::string TenantOf(uid_t uid, std::string_view cgroups) {
  for (const absl::string_view line : absl::StrSplit(std::string(cgroups), '\n')) {
    bool under_slurm = false;
    for (const std::string& part : std::vector<std::string>(absl::StrSplit(line, '/'))) {
      std::optional<std::string> job = under_slurm ? SlurmJob(part) : std::nullopt;
      if (!job) job = Pod(part);
      if (job) return ParseTenant(Cat("uid:", uid, "/", *job));
      under_slurm = under_slurm || part.find("slurm") != std::string::npos;
    }
  }
  return Cat("uid:", uid);
}

std::string TenantOfProcess(uid_t uid, pid_t pid) {
  // This throws if it cannot tell: the uid alone could hand one job the warm slabs of another.
  return TenantOf(uid, ReadFile(Cat("/proc/", pid, "/cgroup")).value_or(""));
}

}  // namespace commpool::daemon
