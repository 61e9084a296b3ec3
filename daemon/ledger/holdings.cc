#include "daemon/ledger/holdings.h"

#include <algorithm>
#include <array>
#include <vector>

#include "daemon/text.h"

namespace commpool::daemon {

Holdings::Owner Holdings::Owner::Of(const Lease& lease) {
  const int pid = lease.holder ? lease.holder->pid : 0;
  const bool draining = lease.state == LeaseState::kDraining;
  if (!lease.group.job.empty()) return {pid, draining, Kind::kJob, lease.group.job};
  if (!lease.group.name.empty()) return {pid, draining, Kind::kGroup, lease.group.name};
  if (!lease.name.empty()) return {pid, draining, Kind::kLease, lease.name};
  return {pid, draining, Kind::kTenant, lease.tenant};
}

std::string Holdings::Owner::Describe(Bytes bytes) const {
  constexpr std::array kKinds = {"job ", "group ", "lease ", "tenant "};
  std::string text = Cat(kKinds.at(static_cast<std::size_t>(kind)), Printable(name), " (");
  if (draining) text += "draining after ";
  if (pid != 0 || draining) text += Cat("pid ", pid, ", ");
  return Cat(text, FormatBytes(bytes), ")");
}

void Holdings::Add(const Lease& lease) { totals_[Owner::Of(lease)] += lease.size; }

void Holdings::Remove(const Lease& lease) {
  const auto total = totals_.find(Owner::Of(lease));
  total->second -= lease.size;
  if (total->second == 0) totals_.erase(total);
}

std::string Holdings::Describe() const {
  constexpr std::size_t kNamed = 3;
  std::vector<std::pair<Owner, Bytes>> largest(std::min(kNamed, totals_.size()));
  std::partial_sort_copy(totals_.begin(), totals_.end(), largest.begin(), largest.end(),
                         [](const auto& a, const auto& b) { return a.second > b.second; });
  std::string text;
  for (const auto& [owner, bytes] : largest) {
    text += Cat(text.empty() ? "" : ", then ", owner.Describe(bytes));
  }
  if (totals_.size() > kNamed) text += Cat(", and ", totals_.size() - kNamed, " more");
  return text;
}

}  // namespace commpool::daemon
