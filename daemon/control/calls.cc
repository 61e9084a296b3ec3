#include "daemon/control/calls.h"

#include <google/protobuf/util/time_util.h>

#include <charconv>

#include "daemon/text.h"

namespace commpool::daemon {
namespace {

using google::protobuf::util::TimeUtil;

constexpr int kMaxPageSize = 10'000;
// gRPC clients refuse a message of more than 4 MiB unless told otherwise.
constexpr std::size_t kMaxPageBytes = 3 << 20;

static_assert(Number(LeaseState::kReleased) == v1::LeaseState_MAX);
static_assert(Number(Cause::kLost) == v1::EventCause_MAX);
static_assert(Number(Origin::kClient) == v1::SlabOrigin_MAX);
static_assert(Number(Registration::kSymmetric) == v1::Registration_MAX);

Duration TtlFromProto(const google::protobuf::Duration& ttl) {
  const bool in_range = ttl.seconds() >= 0 && ttl.nanos() >= 0 && ttl.nanos() < 1'000'000'000 &&
                        ttl.seconds() <= kMaxDuration / std::chrono::seconds(1);
  const Duration duration =
      in_range ? std::chrono::seconds(ttl.seconds()) + Duration(ttl.nanos()) : Duration::zero();
  if (duration == Duration::zero() || duration > kMaxDuration) {
    throw Failure(Code::kInvalidArgument, "ttl must be above zero and at most 365 days, not ",
                  static_cast<double>(ttl.seconds()) + ttl.nanos() / 1e9, "s");
  }
  return duration;
}

LeaseId IdFromProto(std::uint64_t id) {
  if (id == 0) throw Failure(Code::kInvalidArgument, "id is required: ListLeases shows the ids");
  return LeaseId{id};
}

// A token is the id of the last lease of the page before, so no change between pages can make a
// lease that lives throughout appear twice or not at all.
LeaseId PageStart(const std::string& token) {
  std::uint64_t last = 0;
  const char* end = token.data() + token.size();
  const auto [parsed_to, error] = std::from_chars(token.data(), end, last);
  if (!token.empty() && (error != std::errc() || parsed_to != end)) {
    throw Failure(Code::kInvalidArgument, "page_token is not a next_page_token of ListLeases");
  }
  return LeaseId{last};
}

// All but what depends on the moment of asking.
v1::Lease Describe(const Ledger& ledger, const Lease& lease) {
  v1::Lease out;
  out.set_id(Number(lease.id));
  out.set_pool(ledger.pool(lease.pool).spec().name);
  out.set_name(lease.name);
  out.set_group(lease.group.name);
  out.set_size_bytes(lease.size);
  out.set_state(static_cast<v1::LeaseState>(lease.state));
  out.set_tenant(lease.tenant);
  out.set_job(lease.group.job);
  out.set_rank(lease.group.rank);
  out.set_group_size(lease.group.size);
  out.set_group_id(lease.group.id);
  out.set_origin(static_cast<v1::SlabOrigin>(lease.origin));
  out.set_registration(static_cast<v1::Registration>(lease.registration));
  for (const std::string& name : lease.communicators) out.add_communicators(name);
  *out.mutable_ttl() = TimeUtil::NanosecondsToDuration(lease.ttl.count());
  return out;
}

}  // namespace

void ListPools(Engine& engine, const v1::ListPoolsRequest& /*request*/,
               v1::ListPoolsResponse& response) {
  for (const Pool& pool : engine.ledger().pools()) {
    const PoolUsage usage = pool.usage();
    v1::Pool& out = *response.add_pools();
    out.set_name(pool.spec().name);
    out.set_limit_bytes(pool.spec().limit);
    out.set_leased_bytes(usage.leased);
    out.set_draining_bytes(usage.draining);
    out.set_idle_bytes(usage.idle);
    out.set_granularity_bytes(pool.spec().granularity);
    out.set_lease_count(usage.leases);
    out.set_waiter_count(usage.waiters);
    out.set_description(pool.spec().description);
  }
}

void ListLeases(Engine& engine, const v1::ListLeasesRequest& request,
                v1::ListLeasesResponse& response) {
  if (request.page_size() < 0) {
    throw Failure(Code::kInvalidArgument, "page_size cannot be negative: ", request.page_size());
  }
  const int page_size =
      request.page_size() == 0 ? kMaxPageSize : std::min(request.page_size(), kMaxPageSize);
  const Ledger& ledger = engine.ledger();
  const std::optional<PoolId> pool = PoolFilter(ledger, request.pool());

  std::size_t bytes = 0;
  const auto& leases = ledger.leases();
  for (auto it = leases.upper_bound(PageStart(request.page_token())); it != leases.end(); ++it) {
    if (pool && it->second.pool != *pool) continue;
    if (response.leases_size() == page_size || bytes > kMaxPageBytes) {
      response.set_next_page_token(Cat(response.leases().rbegin()->id()));
      return;
    }
    bytes += (*response.add_leases() = ToProto(ledger, it->second)).ByteSizeLong();
  }
}

void GetLease(Engine& engine, const v1::GetLeaseRequest& request, v1::Lease& response) {
  response = ToProto(engine.ledger(), engine.ledger().FindLease(IdFromProto(request.id())));
}

void RenewLease(Engine& engine, const v1::RenewLeaseRequest& request, v1::Lease& response) {
  const LeaseId id = IdFromProto(request.id());
  const auto ttl = request.has_ttl() ? std::optional(TtlFromProto(request.ttl())) : std::nullopt;
  engine.Apply([&](Ledger& ledger) {
    ledger.Renew(id, ttl);
    response = ToProto(ledger, ledger.FindLease(id));
  });
}

void ReleaseLease(Engine& engine, const v1::ReleaseLeaseRequest& request,
                  google::protobuf::Empty& /*response*/) {
  engine.Apply([&](Ledger& ledger) { ledger.Release(IdFromProto(request.id())); });
}

void RevokeLease(Engine& engine, const v1::RevokeLeaseRequest& request, v1::Lease& response) {
  engine.Apply([&](Ledger& ledger) {
    response = ToProto(ledger, ledger.Revoke(IdFromProto(request.id())));
  });
}

OperatorRequest FromProto(const Ledger& ledger, const v1::AcquireLeaseRequest& request,
                          const std::string& default_tenant) {
  CheckLabel("name", request.name());
  CheckLabel("tenant", request.tenant());
  return {.pool = ledger.FindPool(request.pool()),
          .size = request.size_bytes(),
          .tenant = request.tenant().empty() ? default_tenant : request.tenant(),
          .name = request.name(),
          .ttl = request.has_ttl() ? TtlFromProto(request.ttl()) : ledger.lease_ttl()};
}

v1::Lease ToProto(const Ledger& ledger, const Lease& lease) {
  v1::Lease out = Describe(ledger, lease);
  if (lease.holder && lease.state != LeaseState::kDraining) {
    out.add_holders()->set_pid(lease.holder->pid);
  }
  if (const std::optional<Duration> left = ledger.TtlRemaining(lease)) {
    *out.mutable_ttl_remaining() =
        TimeUtil::MillisecondsToDuration(*left / std::chrono::milliseconds(1));
  }
  return out;
}

v1::Event ToProto(const Ledger& ledger, const Event& event) {
  v1::Event out;
  *out.mutable_event_time() = TimeUtil::GetCurrentTime();
  out.set_cause(static_cast<v1::EventCause>(event.cause));
  *out.mutable_lease() = Describe(ledger, event.lease);
  if (event.lease.holder && event.cause != Cause::kDrained) {
    out.mutable_lease()->add_holders()->set_pid(event.lease.holder->pid);
  }
  return out;
}

std::optional<PoolId> PoolFilter(const Ledger& ledger, const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(ledger.FindPool(name));
}

}  // namespace commpool::daemon
