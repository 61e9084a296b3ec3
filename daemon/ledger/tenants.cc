#include "daemon/ledger/tenants.h"

#include <array>

#include "daemon/base/text.h"

namespace commpool::daemon {

Tenants::Use Tenants::UseOf(const Lease& lease) {
  if (lease.is_room()) return {.leases = 1};
  // A named slab has a second fd: its door, or the service manager's copy.
  return {.leases = 1, .fds = lease.named() ? 2 : 1};
}

std::optional<Failure> Tenants::Refusal(const std::string& tenant, Use more, bool counted) const {
  struct Limit {
    int Use::* use;
    int most;
    const char* what;
    const char* setting;
  };
  const std::array<Limit, 4> all = {{
      {&Use::sessions, limits.sessions, "sessions", "limits.sessions"},
      {&Use::leases, limits.leases, "leases and opened buffers", "limits.leases"},
      {&Use::waiters, limits.waiters, "waiting requests", "limits.waiters"},
      {&Use::fds, limits.fds, "of the daemon's fds", "its limit on open files"},
  }};
  const auto found = uses_.find(tenant);
  const Use now = found == uses_.end() ? Use{} : found->second;
  for (const auto& [use, most, what, setting] : all) {
    if (more.*use == 0 || now.*use + (counted ? 0 : more.*use) <= most) continue;
    return Failure(Code::kOutOfMemory, "tenant ", Printable(tenant), " is at its limit of ", most,
                   " ", what, ".")
        .WithAdvice(Cat("Release some, or have the daemon's operator raise ", setting, "."));
  }
  return std::nullopt;
}

void Tenants::Change(const std::string& tenant, Use use, int sign) {
  Use& total = uses_[tenant];
  for (const auto part : {&Use::sessions, &Use::leases, &Use::waiters, &Use::fds}) {
    total.*part += sign * use.*part;
  }
  if (total == Use{}) uses_.erase(tenant);
}

}  // namespace commpool::daemon
