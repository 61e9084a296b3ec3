// What operators have decided: quotas, who shares names, and which pools are being drained.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// In a quota, stands for each tenant that has none of its own.
inline constexpr std::string_view kEachTenant = "*";

// The tenant as the daemon writes it, with no leading zeros. Throws kInvalidArgument unless a
// process could have it: a quota for "alice" would otherwise bind nobody, and say nothing.
std::string ParseTenant(std::string_view text);

// The same for a filter, which may match nothing, and so is returned as it is if it is no tenant.
std::string TenantFilter(std::string_view text);

// Pools go by name here, so that a rule outlasts a restart at which the GPUs have changed.
struct Rules {
  using QuotaKey = std::pair<std::string, std::string>;  // Pool, tenant.
  using Share = std::pair<std::string, std::string>;     // In sorted order.

  // Both parse their tenants.
  static QuotaKey KeyOf(std::string pool, const std::string& tenant);
  static Share ShareOf(const std::string& one, const std::string& other);

  bool operator==(const Rules&) const = default;

  std::map<QuotaKey, Bytes> quotas;
  std::set<Share> shares;
  std::map<std::string, PoolState> states;  // Never kOpen.
};

struct Policy {
  std::optional<Bytes> QuotaOf(const std::string& pool, const std::string& tenant) const;
  // The tenants whose names `tenant` sees: itself first.
  std::vector<std::string> OwnersSeenBy(const std::string& tenant) const;
  PoolState StateOf(const std::string& pool) const;

  Rules configured;
  Rules live;  // Set through the running daemon. These win.
};

}  // namespace commpool::daemon
