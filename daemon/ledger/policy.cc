#include "daemon/ledger/policy.h"

#include <algorithm>

#include "daemon/text.h"

namespace commpool::daemon {
namespace {

// Takes `prefix`, and one or more of `letters` after it, off the front of `text`.
bool Consume(std::string_view& text, std::string_view prefix, std::string_view letters) {
  if (!text.starts_with(prefix)) return false;
  const std::size_t end = std::min(text.find_first_not_of(letters, prefix.size()), text.size());
  if (end == prefix.size()) return false;
  text.remove_prefix(end);
  return true;
}

}  // namespace

void CheckTenant(std::string_view tenant) {
  CheckLabel("the tenant", tenant);
  constexpr std::string_view kDigits = "0123456789";
  std::string_view rest = tenant;
  if (Consume(rest, "uid:", kDigits)) {
    if (!Consume(rest, "/slurm:", kDigits)) Consume(rest, "/pod:", "0123456789abcdef-");
    if (rest.empty()) return;
  }
  throw Failure(Code::kInvalidArgument, Quoted(tenant),
                " is not a tenant: expected uid:1000, uid:1000/slurm:4242 or uid:1000/pod:UID");
}

Rules::QuotaKey Rules::KeyOf(std::string pool, std::string tenant) {
  if (tenant != kEachTenant) CheckTenant(tenant);
  return {std::move(pool), std::move(tenant)};
}

Rules::Share Rules::ShareOf(const std::string& one, const std::string& other) {
  CheckTenant(one);
  CheckTenant(other);
  if (one == other) {
    throw Failure(Code::kInvalidArgument, "a share needs two tenants, not ", one, " twice");
  }
  return std::minmax(one, other);
}

std::optional<Bytes> Policy::QuotaOf(const std::string& pool, const std::string& tenant) const {
  if (live.quotas.empty() && configured.quotas.empty()) return std::nullopt;
  for (const std::string_view who : {std::string_view(tenant), kEachTenant}) {
    const Rules::QuotaKey key(pool, who);
    for (const Rules* rules : {&live, &configured}) {
      if (const auto quota = rules->quotas.find(key); quota != rules->quotas.end()) {
        return quota->second;
      }
    }
  }
  return std::nullopt;
}

std::vector<std::string> Policy::NamespacesOf(const std::string& tenant) const {
  std::vector<std::string> tenants = {tenant};
  for (const Rules* rules : {&live, &configured}) {
    for (const auto& [one, other] : rules->shares) {
      if (one == tenant || other == tenant) tenants.push_back(one == tenant ? other : one);
    }
  }
  return tenants;
}

PoolState Policy::StateOf(const std::string& pool) const {
  const auto found = live.states.find(pool);
  return found == live.states.end() ? PoolState::kOpen : found->second;
}

}  // namespace commpool::daemon
