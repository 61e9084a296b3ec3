#include "daemon/ledger/usage_totals.h"

#include <algorithm>
#include <array>
#include <vector>

#include "common/check.h"
#include "daemon/base/text.h"

namespace commpool::daemon {

namespace {

template <typename Totals, typename Key>
void Subtract(Totals& totals, const Key& key, Bytes size) {
  const auto total = totals.find(key);
  COMMPOOL_CHECK(total != totals.end() && total->second >= size);
  total->second -= size;
  if (total->second == 0) totals.erase(total);
}

}  // namespace

UsageTotals::Owner UsageTotals::Owner::Of(const Lease& lease) {
  // A named lease outlives its writer.
  const int pid = lease.holder && !lease.named() ? lease.holder->pid : 0;
  const auto owner = [&](By by, const std::string& name) {
    return Owner{pid, lease.state == LeaseState::kDraining, by, name, lease.tenant};
  };
  if (!lease.group.job.empty()) return owner(By::kJob, lease.group.job);
  if (!lease.group.name.empty())
    return owner(lease.traits().of_region || lease.departs ? By::kRegion : By::kGroup,
                 lease.group.name);
  if (!lease.name.empty()) return owner(By::kName, lease.name);
  return owner(lease.is_room() ? By::kClaim : By::kTenant, lease.tenant);
}

std::string UsageTotals::Owner::Describe(Bytes bytes) const {
  constexpr std::array kWords = {"job ", "group ", "region ", "lease ", "a claim of ", "tenant "};
  std::string text = Cat(kWords.at(static_cast<std::size_t>(by)), Printable(name), " (");
  if (draining) text += "draining after ";
  if (pid != 0 || draining) text += Cat("pid ", pid, ", ");
  return Cat(text, FormatBytes(bytes), ")");
}

void UsageTotals::Add(const Lease& lease) {
  if (lease.size == 0) return;
  by_owner_[Owner::Of(lease)] += lease.size;
  by_tenant_[lease.tenant] += lease.size;
  by_place_.emplace_hint(by_place_.end(), std::pair(lease.place, lease.id), &lease);
}

void UsageTotals::Remove(const Lease& lease) {
  if (lease.size == 0) return;
  Subtract(by_owner_, Owner::Of(lease), lease.size);
  Subtract(by_tenant_, lease.tenant, lease.size);
  by_place_.erase({lease.place, lease.id});
}

void UsageTotals::NoteMoved(const Lease& lease) {
  if (lease.size != 0) by_place_.at({lease.place, lease.id}) = &lease;
}

UsageTotals::Later UsageTotals::After(LeaseId place, const std::string& tenant) const {
  Later later;
  for (auto it = by_place_.rbegin(); it != by_place_.rend() && it->first.first > place; ++it) {
    const Lease& lease = *it->second;
    if (!tenant.empty() && lease.tenant != tenant) continue;
    later.all += lease.size;
    if (lease.skipped) later.skipped += lease.size;
  }
  return later;
}

std::vector<const Lease*> UsageTotals::VersionsOf(const Name& name) const {
  std::vector<const Lease*> versions;
  for (const auto& [place, lease] : by_place_) {
    if (lease->version && lease->granted() && lease->full_name() == name) versions.push_back(lease);
  }
  return versions;
}

Bytes UsageTotals::Of(const std::string& tenant) const {
  const auto found = by_tenant_.find(tenant);
  return found == by_tenant_.end() ? 0 : found->second;
}

Bytes UsageTotals::OfProcess(int pid) const {
  Bytes total = 0;
  for (auto it = by_owner_.lower_bound({pid}); it != by_owner_.end() && it->first.pid == pid; ++it)
    total += it->second;
  return pid == 0 ? 0 : total;
}

std::string UsageTotals::Describe(const std::string& tenant) const {
  std::vector<std::pair<const Owner*, Bytes>> owners;
  for (const auto& [owner, bytes] : by_owner_) {
    if (tenant.empty() || owner.tenant == tenant) owners.emplace_back(&owner, bytes);
  }
  const std::size_t named = std::min<std::size_t>(3, owners.size());
  std::partial_sort(owners.begin(), owners.begin() + static_cast<std::ptrdiff_t>(named),
                    owners.end(), [](const auto& a, const auto& b) { return a.second > b.second; });
  std::string text;
  for (std::size_t i = 0; i < named; ++i) {
    text += Cat(i == 0 ? "" : ", then ", owners[i].first->Describe(owners[i].second));
  }
  if (owners.size() > named) text += Cat(", and ", owners.size() - named, " more");
  return text;
}

}  // namespace commpool::daemon
