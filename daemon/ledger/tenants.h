// What keeps one tenant from using up the daemon's fds and memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

struct Limits {
  // What one tenant may have at a time, in all pools together.
  int sessions = 4096;
  int leases = 32'768;  // With requests for them, and buffers that it has opened.
  int waiters = 4096;
  int fds = 1 << 20;  // The daemon lowers this to a part of its own limit.
  Duration ttl = std::chrono::days(7);

  int watchers = 256;  // Of events, on the whole daemon.
};

struct TenantUse {
  bool operator==(const TenantUse&) const = default;

  int sessions = 0;
  int leases = 0;
  int waiters = 0;
  int fds = 0;
};

class Tenants {
 public:
  using Use = TenantUse;

  static constexpr Use kSession{.sessions = 1, .fds = 2};  // Its socket and its pidfd.
  static constexpr Use kOpened{.leases = 1};
  static constexpr Use kWaiter{.waiters = 1};
  static Use UseOf(const Lease& lease);

  void Add(const std::string& tenant, Use use) { Change(tenant, use, 1); }
  void Remove(const std::string& tenant, Use use) { Change(tenant, use, -1); }

  // Names the limit that `more` would take the tenant past, if there is one. If `counted`, it
  // has been added already.
  std::optional<Failure> Refusal(const std::string& tenant, Use more, bool counted = false) const;

  const std::unordered_map<std::string, Use>& uses() const { return uses_; }

  Limits limits;

 private:
  void Change(const std::string& tenant, Use use, int sign);

  std::unordered_map<std::string, Use> uses_;  // Never all zero.
};

}  // namespace commpool::daemon
