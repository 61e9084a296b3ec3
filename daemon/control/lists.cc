// The List calls of calls.h.
#include <algorithm>
#include <array>
#include <map>

#include "common/number.h"
#include "daemon/control/calls.h"
#include "daemon/control/cards.h"
#include "daemon/control/messages.h"

namespace commpool::daemon {
namespace {

constexpr int kMaxPageSize = 10'000;
// gRPC clients refuse a message of more than 4 MiB unless told otherwise.
constexpr std::size_t kMaxPageBytes = 3 << 20;
// Explaining a wait looks at every holder, and no trainer is answered meanwhile.
constexpr int kMaxWaitersInPage = 256;

// Fills one page. A token is the key of the last item of the page before, so no change between
// pages can make an item that lives throughout appear twice or not at all.
template <typename Response, typename Item>
class Page {
 public:
  template <typename Request>
  Page(const Request& request, Response& response, google::protobuf::RepeatedPtrField<Item>* items,
       int most = kMaxPageSize)
      : prefix_(Item::descriptor()->name() + "/"),
        size_(request.page_size() == 0 ? most : std::min(request.page_size(), most)),
        response_(response),
        items_(*items) {
    if (size_ < 0) throw Failure(Code::kInvalidArgument, "page_size cannot be negative: ", size_);
    const std::string& token = request.page_token();
    if (token.empty()) return;
    if (!token.starts_with(prefix_)) throw BadToken();
    last_ = token.substr(prefix_.size());
  }

  // For items that are keyed by a number.
  std::uint64_t After() const {
    if (const auto number = ToNumber<std::uint64_t>(last_.empty() ? "0" : last_)) return *number;
    throw BadToken();
  }

  // Offer items in the order of their keys, until this returns false.
  bool Offer(std::string key, Item item) {
    if (key <= last_) return true;
    if (items_.size() == size_ || bytes_ > kMaxPageBytes) {
      response_.set_next_page_token(prefix_ + last_);
      return false;
    }
    last_ = std::move(key);
    bytes_ += item.ByteSizeLong();
    items_.Add(std::move(item));
    return true;
  }

 private:
  static Failure BadToken() {
    return Failure(Code::kInvalidArgument, "page_token is not a next_page_token of this call");
  }

  const std::string prefix_;
  const int size_;
  Response& response_;
  google::protobuf::RepeatedPtrField<Item>& items_;
  std::string last_;
  std::size_t bytes_ = 0;
};

// Sorts as the number does.
std::string Key(std::uint64_t number) {
  const std::string digits = std::to_string(number);
  return std::string(20 - digits.size(), '0') + digits;
}

bool Matches(const std::string& filter, const std::string& value) {
  return filter.empty() || filter == value;
}

template <typename Enum>
bool Matches(int filter, Enum value) {
  return filter == 0 || filter == static_cast<int>(value);
}

Duration DurationFilter(const char* field, const google::protobuf::Duration& duration) {
  const std::chrono::seconds seconds(duration.seconds());
  if (seconds.count() < 0 || duration.nanos() < 0) {
    throw Failure(Code::kInvalidArgument, field, " cannot be negative");
  }
  constexpr auto kLongest = std::chrono::floor<std::chrono::seconds>(kMaxDuration);
  return std::min(seconds, kLongest) + Duration(duration.nanos());
}

// The filters that leases, waiters, groups and regions have in common.
template <typename Request>
auto FilterOf(const Ledger& ledger, const Request& request) {
  return
      [&request, only = PoolFilter(ledger, request.pool()), whose = TenantFilter(request.tenant())](
          PoolId pool, const std::string& tenant, const GroupLabel& label) {
        return pool == only.value_or(pool) && Matches(whose, tenant) &&
               Matches(request.job(), label.job);
      };
}

}  // namespace

void ListPools(Engine& engine, const v1::ListPoolsRequest& request,
               v1::ListPoolsResponse& response) {
  const Ledger& ledger = engine.ledger();
  const std::optional<PoolId> only = PoolFilter(ledger, request.pool());
  Page page(request, response, response.mutable_pools());
  for (std::size_t i = page.After(); i < ledger.pools().size(); ++i) {
    v1::Pool pool = ToProto(ledger, PoolId{i});
    if (PoolId{i} != only.value_or(PoolId{i}) || !Matches(request.state(), pool.state())) continue;
    if (!page.Offer(Key(i + 1), std::move(pool))) return;
  }
}

void ListCards(Engine& engine, const v1::ListCardsRequest& request,
               v1::ListCardsResponse& response) {
  const Ledger& ledger = engine.ledger();
  const std::optional<PoolId> only = PoolFilter(ledger, request.pool());
  Page page(request, response, response.mutable_cards());
  engine.ReadCards();
  for (std::size_t i = page.After(); i < ledger.pools().size(); ++i) {
    if (!ledger.pools()[i].spec().is_gpu || PoolId{i} != only.value_or(PoolId{i})) continue;
    if (!page.Offer(Key(i + 1), CardToProto(ledger, PoolId{i}))) return;
  }
}

void ListLeases(Engine& engine, const v1::ListLeasesRequest& request,
                v1::ListLeasesResponse& response) {
  const Ledger& ledger = engine.ledger();
  const auto wanted = FilterOf(ledger, request);
  Page page(request, response, response.mutable_leases());
  const auto& leases = ledger.leases();
  for (auto it = leases.upper_bound(LeaseId{page.After()}); it != leases.end(); ++it) {
    const auto& [id, lease] = *it;
    const bool held =
        request.pid() == 0 || std::ranges::count(lease.holds, request.pid(), &Hold::pid) > 0;
    if (!wanted(lease.pool, lease.tenant, lease.group) || !held ||
        !Matches(request.state(), lease.state) || !Matches(request.kind(), lease.kind)) {
      continue;
    }
    if (!page.Offer(Key(Number(id)), ToProto(ledger, lease))) return;
  }
}

void ListWaiters(Engine& engine, const v1::ListWaitersRequest& request,
                 v1::ListWaitersResponse& response) {
  const Ledger& ledger = engine.ledger();
  const auto wanted = FilterOf(ledger, request);
  Page page(request, response, response.mutable_waiters(), kMaxWaitersInPage);
  const auto& waiters = ledger.waiters();
  for (auto it = waiters.upper_bound(LeaseId{page.After()}); it != waiters.end(); ++it) {
    const auto& [id, waiter] = *it;
    if (!wanted(waiter.name.pool, waiter.name.tenant, waiter.group)) continue;
    if (!page.Offer(Key(Number(id)), ToProto(ledger, waiter))) return;
  }
}

void ListGroups(Engine& engine, const v1::ListGroupsRequest& request,
                v1::ListGroupsResponse& response) {
  const Ledger& ledger = engine.ledger();
  const auto wanted = FilterOf(ledger, request);
  Page page(request, response, response.mutable_groups());
  std::map<std::array<std::uint64_t, 4>, v1::Group> groups;
  for (const auto& [id, lease] : ledger.leases()) {
    if (lease.kind != Kind::kGroup || lease.holds.empty() ||
        !wanted(lease.pool, lease.tenant, lease.group))
      continue;
    const GroupLabel& label = lease.group;
    const SessionId session = lease.holder->session;
    v1::Group& out = groups[{Number(session), Number(lease.pool), label.id, label.rank}];
    out.set_reserved_bytes(out.reserved_bytes() + lease.size);
    out.set_lease_count(out.lease_count() + 1);
    if (out.lease_count() > 1) continue;
    out.set_pool(ledger.pool(lease.pool).spec().name);
    out.set_tenant(lease.tenant);
    out.set_job(label.job);
    out.set_name(label.name);
    out.set_group_id(label.id);
    out.set_rank(label.rank);
    out.set_group_size(label.size);
    out.set_pid(lease.holder->pid);
    const GroupUses& uses = ledger.sessions().at(session).uses;
    if (const auto use = uses.find({label.id, label.rank}); use != uses.end()) {
      out.set_live_bytes(use->second.live);
      out.set_peak_live_bytes(use->second.peak_live);
    }
  }
  for (auto& [numbers, group] : groups) {
    std::string key;
    for (const std::uint64_t number : numbers) key += Key(number);
    if (!page.Offer(std::move(key), std::move(group))) return;
  }
}

void ListRegions(Engine& engine, const v1::ListRegionsRequest& request,
                 v1::ListRegionsResponse& response) {
  const Ledger& ledger = engine.ledger();
  const auto wanted = FilterOf(ledger, request);
  Page page(request, response, response.mutable_regions());
  std::map<std::string, std::pair<const Ledger::Session*, const RegionUse*>> regions;
  for (const auto& [id, session] : ledger.sessions()) {
    for (const RegionUse& region : session.regions) {
      if (!wanted(region.pool, session.process.tenant, region.label)) continue;
      regions[Key(Number(id)) + Key(region.label.id)] = {&session, &region};
    }
  }
  for (const auto& [key, region] : regions) {
    if (!page.Offer(key, ToProto(ledger, *region.first, *region.second))) return;
  }
}

void ListHistory(Engine& engine, const v1::ListHistoryRequest& request,
                 v1::ListHistoryResponse& response) {
  const Ledger& ledger = engine.ledger();
  const std::optional<PoolId> pool = PoolFilter(ledger, request.pool());
  const std::string tenant = TenantFilter(request.tenant());
  const WallTime now = std::chrono::system_clock::now();
  const WallTime earliest =
      request.has_since() ? now - DurationFilter("since", request.since()) : WallTime();
  const Duration shortest = DurationFilter("min_duration", request.min_duration());
  const auto& kinds = request.kinds();
  response.set_dropped_count(engine.history().dropped());
  Page page(request, response, response.mutable_entries());
  const auto& entries = engine.history().entries();
  for (auto it = entries.upper_bound(page.After()); it != entries.end(); ++it) {
    const auto& [id, entry] = *it;
    const Subject& who = entry.who;
    const bool whose = who.pool == pool.value_or(who.pool) && Matches(tenant, who.tenant) &&
                       Matches(request.job(), who.job) && Matches(request.pid(), who.pid);
    const bool kind = kinds.empty() || std::ranges::count(kinds, static_cast<int>(entry.kind)) > 0;
    const bool time = entry.end.value_or(now) >= earliest && entry.Length(now) >= shortest;
    if (whose && kind && time && !page.Offer(Key(id), ToProto(ledger, id, entry, now))) return;
  }
}

void ListQuotas(Engine& engine, const v1::ListQuotasRequest& request,
                v1::ListQuotasResponse& response) {
  const Ledger& ledger = engine.ledger();
  const std::optional<PoolId> only = PoolFilter(ledger, request.pool());
  const std::string wanted = only ? ledger.pool(*only).spec().name : "";
  Page page(request, response, response.mutable_quotas());
  auto quotas = ledger.policy().live.quotas;
  quotas.insert(ledger.policy().configured.quotas.begin(), ledger.policy().configured.quotas.end());
  const std::string tenant = TenantFilter(request.tenant());
  for (const auto& [key, limit] : quotas) {
    const std::string& pool = key.first;
    // A quota outlasts a restart at which its GPU is missing.
    const bool exists = std::ranges::any_of(
        ledger.pools(), [&pool](const Pool& each) { return each.spec().name == pool; });
    if (!exists || !Matches(wanted, pool) || !Matches(tenant, key.second)) continue;
    if (!page.Offer(Cat(pool, " ", key.second), QuotaToProto(ledger, key))) return;
  }
}

void ListShares(Engine& engine, const v1::ListSharesRequest& request,
                v1::ListSharesResponse& response) {
  const Ledger& ledger = engine.ledger();
  Page page(request, response, response.mutable_shares());
  auto shares = ledger.policy().live.shares;
  shares.insert(ledger.policy().configured.shares.begin(), ledger.policy().configured.shares.end());
  const std::string tenant = TenantFilter(request.tenant());
  for (const Rules::Share& share : shares) {
    const auto& [one, other] = share;
    if (!Matches(tenant, one) && !Matches(tenant, other)) continue;
    if (!page.Offer(Cat(one, " ", other), ShareToProto(ledger, share))) return;
  }
}

}  // namespace commpool::daemon
