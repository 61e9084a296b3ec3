#include "daemon/ledger/policy.h"

#include <algorithm>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

constexpr std::string_view kDigits = "0123456789";

// Takes `prefix`, and one or more of `letters` after it, off the front of `text`, and adds them to
// `out`.
bool Consume(std::string_view& text, std::string_view prefix, std::string_view letters,
             std::string& out) {
  if (!text.starts_with(prefix)) return false;
  const std::size_t end = std::min(text.find_first_not_of(letters, prefix.size()), text.size());
  std::string_view word = text.substr(prefix.size(), end - prefix.size());
  if (word.empty()) return false;
  if (letters == kDigits)
    word.remove_prefix(std::min(word.find_first_not_of('0'), word.size() - 1));
  out.append(prefix).append(word);
  text.remove_prefix(end);
  return true;
}

std::optional<std::string> ReadTenant(std::string_view text) {
  std::string tenant;
  if (!Consume(text, "uid:", kDigits, tenant)) return std::nullopt;
  if (!Consume(text, "/slurm:", kDigits, tenant)) {
    Consume(text, "/pod:", "0123456789abcdef-", tenant);
  }
  return text.empty() ? std::optional(tenant) : std::nullopt;
}

}  // namespace

std::string ParseTenant(std::string_view text) {
  CheckLabel("the tenant", text);
  if (std::optional<std::string> tenant = ReadTenant(text)) return *tenant;
  throw Failure(Code::kInvalidArgument, Quoted(text),
                " is not a tenant: expected uid:1000, uid:1000/slurm:4242 or uid:1000/pod:UID");
}

std::string TenantFilter(std::string_view text) {
  return ReadTenant(text).value_or(std::string(text));
}

Rules::QuotaKey Rules::KeyOf(std::string pool, const std::string& tenant) {
  return {std::move(pool), tenant == kEachTenant ? tenant : ParseTenant(tenant)};
}

Rules::Share Rules::ShareOf(const std::string& one, const std::string& other) {
  const Share share{ParseTenant(one), ParseTenant(other)};
  if (share.first == share.second) {
    throw Failure(Code::kInvalidArgument, "a share needs two tenants, not ", share.first, " twice");
  }
  return std::minmax(share.first, share.second);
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

std::vector<std::string> Policy::OwnersSeenBy(const std::string& tenant) const {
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
