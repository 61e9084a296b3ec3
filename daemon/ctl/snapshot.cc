#include "daemon/ctl/snapshot.h"

#include <pwd.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <tuple>

#include "daemon/ctl/public_status.h"
#include "daemon/ctl/selection.h"
#include "daemon/ctl/words.h"

namespace commpool::daemon::ctl {
namespace {

std::vector<Holding> AddUp(const v1::ListLeasesResponse& leases) {
  const auto key = [](const v1::Lease& lease) {
    return std::tuple(lease.pool(), lease.tenant(), lease.job(), lease.group(), lease.group_id(),
                      lease.rank(), lease.kind(), Pids(lease));
  };
  std::map<decltype(key(v1::Lease())), std::size_t> places;
  std::vector<Holding> holdings;
  for (const v1::Lease& lease : leases.leases()) {
    const auto [place, is_new] = places.emplace(key(lease), holdings.size());
    if (is_new) holdings.push_back({.first = lease});
    Holding& holding = holdings[place->second];
    ++holding.lease_count;
    holding.reserved += lease.size_bytes();
    holding.state = std::max(holding.state, lease.state());
  }
  return holdings;
}

void AddLiveBytes(const v1::ListGroupsResponse& groups, std::vector<Holding>& holdings) {
  std::map<std::tuple<std::string, std::int32_t, std::uint64_t, std::uint32_t>, Bytes> live;
  for (const v1::Group& group : groups.groups()) {
    live[{group.pool(), group.pid(), group.group_id(), group.rank()}] = group.live_bytes();
  }
  for (Holding& holding : holdings) {
    const v1::Lease& lease = holding.first;
    if (lease.kind() != v1::LEASE_KIND_GROUP || lease.holders().empty()) continue;
    const auto found =
        live.find({lease.pool(), lease.holders(0).pid(), lease.group_id(), lease.rank()});
    if (found != live.end()) holding.live = found->second;
  }
}

std::string UserName(std::int64_t uid) {
  if (uid < 0) return "";
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  ::getpwuid_r(static_cast<uid_t>(uid), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_name : Cat(uid);
}

v1::Status AskAsOperator(const Control& control, const std::vector<std::string>& pools) {
  v1::Status status;
  const PoolSelection selection(control, pools);
  *status.mutable_pools() = selection.pools();
  *status.mutable_cards() = control.List(v1::ListCardsRequest());
  *status.mutable_leases() = control.List(Filtered(v1::ListLeasesRequest(), selection, {}));
  *status.mutable_waiters() = control.List(Filtered(v1::ListWaitersRequest(), selection, {}));
  *status.mutable_groups() = control.List(v1::ListGroupsRequest());
  *status.mutable_regions() = control.List(v1::ListRegionsRequest());
  *status.mutable_daemon() = control.Call(v1::GetDaemonRequest());
  return status;
}

}  // namespace

std::string Holding::Name() const {
  if (!first.group().empty()) return first.group();
  if (lease_count == 1) return NameOf(first);
  return Count(lease_count, first.kind() == v1::LEASE_KIND_CLAIM ? "claim" : "buffer");
}

Snapshot TakeSnapshot(const std::filesystem::path& dir, const std::vector<std::string>& pools,
                      Duration timeout, const std::stop_token& stop) {
  std::optional<v1::Status> status = ReadPublicStatus(dir, timeout);
  if (!status) status = AskAsOperator(Control(dir, timeout, stop), pools);
  const PoolSelection selection(status->pools(), pools);
  selection.Narrow(*status);
  Snapshot snapshot{.daemon = status->daemon(),
                    .pools = selection.pools(),
                    .cards = status->cards(),
                    .leases = std::move(*status->mutable_leases()),
                    .waiters = status->waiters(),
                    .regions = status->regions()};
  std::ranges::copy_if(snapshot.leases.leases(), std::back_inserter(snapshot.versions),
                       &v1::Lease::has_version);
  snapshot.holdings = AddUp(snapshot.leases);
  AddLiveBytes(status->groups(), snapshot.holdings);

  for (const v1::Card& card : snapshot.cards.cards()) {
    for (const v1::CardProcess& process : card.processes())
      snapshot.users.push_back(
          {card.pool(), UserName(process.uid()), card.trouble().empty(), process});
  }

  std::map<std::string, std::size_t> order;
  for (const v1::Pool& pool : snapshot.pools.pools()) order.emplace(pool.name(), order.size());
  std::ranges::stable_sort(snapshot.holdings, [&order](const Holding& a, const Holding& b) {
    return std::pair(order.at(a.first.pool()), b.reserved) <
           std::pair(order.at(b.first.pool()), a.reserved);
  });
  return snapshot;
}

}  // namespace commpool::daemon::ctl
