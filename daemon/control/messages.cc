#include "daemon/control/messages.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>

#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

using google::protobuf::util::TimeUtil;

static_assert(kKinds.size() == v1::LeaseKind_MAX);
static_assert(Number(LeaseState::kReleased) == v1::LeaseState_MAX);
static_assert(Number(Cause::kHolderExited) == v1::EventCause_MAX);
static_assert(Number(Origin::kClient) == v1::SlabOrigin_MAX);
static_assert(Number(Registration::kSymmetric) == v1::Registration_MAX);
static_assert(Number(PoolState::kClosed) == v1::PoolState_MAX);
static_assert(Number(Obstacle::kName) == v1::WaitReason_MAX);

google::protobuf::Duration Milliseconds(Duration duration) {
  return ToProto(std::chrono::floor<std::chrono::milliseconds>(duration));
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
  for (const Hold& hold : lease.holds) out.add_holders()->set_pid(hold.pid);
  out.set_tenant(lease.tenant);
  out.set_job(lease.group.job);
  out.set_rank(lease.group.rank);
  out.set_group_size(lease.group.size);
  out.set_group_id(lease.group.id);
  out.set_origin(static_cast<v1::SlabOrigin>(lease.origin));
  out.set_registration(static_cast<v1::Registration>(lease.registration));
  for (const std::string& name : lease.communicators) out.add_communicators(name);
  *out.mutable_ttl() = ToProto(lease.ttl);
  out.set_kind(static_cast<v1::LeaseKind>(lease.kind));
  out.set_published(lease.published());
  out.set_namespace_(lease.space);
  if (lease.version) {
    v1::LeaseVersion& version = *out.mutable_version();
    version.set_number(lease.version->number);
    *version.mutable_create_time() = TimeUtil::MillisecondsToTimestamp(
        static_cast<std::int64_t>(lease.version->created_unix_ms));
    version.set_draft(lease.draft());
    for (const Hold& hold : lease.holds) {
      if (!lease.draft() && (!lease.IsWriters(hold) || hold.count > 1)) {
        version.add_reader_pids(hold.pid);
      }
    }
  }
  return out;
}

// TimeUtil::GetCurrentTime() has only whole seconds.
google::protobuf::Timestamp Timestamp(WallTime time) {
  return TimeUtil::NanosecondsToTimestamp(Duration(time.time_since_epoch()).count());
}

template <typename Message>
void Describe(const Subject& who, Bytes size, Message& out) {
  out.set_pid(who.pid);
  out.set_tenant(who.tenant);
  out.set_job(who.job);
  out.set_name(who.name);
  out.set_size_bytes(size);
}

}  // namespace

google::protobuf::Duration ToProto(Duration duration) {
  return TimeUtil::NanosecondsToDuration(duration.count());
}

v1::Pool ToProto(const Ledger& ledger, PoolId pool) {
  const PoolSpec& spec = ledger.pool(pool).spec();
  const PoolUsage usage = ledger.pool(pool).usage();
  v1::Pool out;
  out.set_name(spec.name);
  out.set_limit_bytes(spec.limit);
  out.set_leased_bytes(usage.leased);
  out.set_draining_bytes(usage.draining);
  out.set_idle_bytes(usage.idle);
  out.set_granularity_bytes(spec.granularity);
  out.set_lease_count(usage.leases);
  out.set_waiter_count(ledger.WaitingForRoom(pool));
  out.set_description(spec.description);
  out.set_state(static_cast<v1::PoolState>(ledger.policy().StateOf(spec.name)));
  out.set_claimed_bytes(usage.claimed);
  out.set_parked_bytes(usage.parked);
  return out;
}

v1::Lease ToProto(const Ledger& ledger, const Lease& lease) {
  v1::Lease out = Describe(ledger, lease);
  if (const std::optional<Duration> left = ledger.TtlRemaining(lease)) {
    *out.mutable_ttl_remaining() = Milliseconds(*left);
  }
  return out;
}

v1::Waiter ToProto(const Ledger& ledger, const Waiter& waiter) {
  v1::Waiter out;
  out.set_id(Number(waiter.id));
  out.set_pool(ledger.pool(waiter.name.pool).spec().name);
  out.set_size_bytes(waiter.size);
  out.set_tenant(waiter.name.tenant);
  out.set_pid(waiter.holder.pid);
  out.set_job(waiter.group.job);
  out.set_group(waiter.group.name);
  out.set_rank(waiter.group.rank);
  out.set_name(waiter.name.text);
  out.set_namespace_(waiter.name.space);
  out.set_priority(waiter.priority);
  if (waiter.kind) out.set_kind(static_cast<v1::LeaseKind>(*waiter.kind));
  out.set_reason(static_cast<v1::WaitReason>(ledger.ObstacleOf(waiter)));
  out.set_explanation(ledger.Explain(waiter));
  *out.mutable_waited() = Milliseconds(ledger.now() - waiter.since);
  *out.mutable_timeout_remaining() = Milliseconds(waiter.until - ledger.now());
  return out;
}

v1::Region ToProto(const Ledger& ledger, const Ledger::Session& session, const RegionUse& region) {
  v1::Region out;
  out.set_pool(ledger.pool(region.pool).spec().name);
  out.set_tenant(session.process.tenant);
  out.set_job(region.label.job);
  out.set_name(region.label.name);
  out.set_region_id(region.label.id);
  out.set_pid(session.process.pid);
  for (const auto& [id, lease] : session.leases) {
    if (lease->group.id != region.label.id) continue;
    if (lease->kind == Kind::kRegion) out.set_resident_bytes(out.resident_bytes() + lease->size);
    if (lease->lazy) out.set_lazy_bytes(out.lazy_bytes() + lease->size);
    if (lease->kind == Kind::kParked) out.set_parked_bytes(out.parked_bytes() + lease->size);
  }
  // A report can be a heartbeat old.
  out.set_suspended(out.lazy_bytes() > 0 || region.suspended);
  out.set_size_bytes(out.suspended() ? std::max(region.size, out.resident_bytes())
                                     : out.resident_bytes());
  if (const std::optional<RegionUse::Switch>& last = region.last_switch) {
    v1::RegionSwitch& to = *out.mutable_last_switch();
    to.set_resumed(last->resumed);
    *to.mutable_wait_time() = ToProto(last->wait);
    *to.mutable_copy_time() = ToProto(last->copy);
    to.set_copied_bytes(last->copied);
  }
  return out;
}

v1::Event ToProto(const Ledger& ledger, const Event& event) {
  v1::Event out;
  *out.mutable_event_time() = Timestamp(std::chrono::system_clock::now());
  out.set_cause(static_cast<v1::EventCause>(event.cause));
  *out.mutable_lease() = Describe(ledger, event.lease);
  return out;
}

v1::HistoryEntry ToProto(const Ledger& ledger, History::Id id, const HistoryEntry& entry,
                         WallTime now) {
  v1::HistoryEntry out;
  out.set_id(id);
  out.set_kind(static_cast<v1::HistoryKind>(entry.kind));
  *out.mutable_start_time() = Timestamp(entry.start);
  *out.mutable_duration() = ToProto(entry.Length(now));
  out.set_ongoing(!entry.end);
  out.set_pool(ledger.pool(entry.who.pool).spec().name);
  Describe(entry.who, entry.size, out);
  out.set_detail(Printable(entry.detail));
  for (const auto& [who, size] : entry.behind) Describe(who, size, *out.add_behind());
  if (entry.failure) out.set_error(static_cast<v1::ErrorCode>(*entry.failure));
  out.set_count(entry.count);
  return out;
}

v1::Quota QuotaToProto(const Ledger& ledger, const Rules::QuotaKey& key) {
  const auto& [pool, tenant] = key;
  v1::Quota out;
  out.set_pool(pool);
  out.set_tenant(tenant);
  out.set_limit_bytes(ledger.policy().QuotaOf(pool, tenant).value());
  out.set_used_bytes(ledger.pool(ledger.FindPool(pool)).totals().Of(tenant));
  out.set_from_config(!ledger.policy().live.quotas.contains(key));
  return out;
}

v1::Share ShareToProto(const Ledger& ledger, const Rules::Share& share) {
  v1::Share out;
  out.set_tenant(share.first);
  out.set_other_tenant(share.second);
  out.set_from_config(ledger.policy().configured.shares.contains(share));
  return out;
}

std::optional<PoolId> PoolFilter(const Ledger& ledger, const std::string& name) {
  return name.empty() ? std::nullopt : std::optional(ledger.FindPool(name));
}

}  // namespace commpool::daemon
