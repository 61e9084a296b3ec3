#include "daemon/control/calls.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <filesystem>

#include "common/packet_socket.h"
#include "daemon/base/text.h"
#include "daemon/control/messages.h"

namespace commpool::daemon {
namespace {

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

}  // namespace

void GetDaemon(Engine& engine, const v1::GetDaemonRequest& /*request*/, v1::Daemon& response) {
  const Ledger& ledger = engine.ledger();
  response.set_version(COMMPOOL_VERSION);
  response.set_protocol_version(kProtocolVersion);
  response.set_pid(::getpid());
  std::error_code ignored;
  response.set_pid_namespace(std::filesystem::read_symlink("/proc/self/ns/pid", ignored));
  *response.mutable_start_time() = google::protobuf::util::TimeUtil::TimeTToTimestamp(
      std::chrono::system_clock::to_time_t(engine.start_time()));
  *response.mutable_lease_ttl() = ToProto(ledger.lease_ttl());
  response.set_has_fd_store(engine.has_fd_store());
  response.set_session_count(ledger.sessions().size());
  response.set_unseen_session_count(std::ranges::count_if(
      ledger.sessions(), [](const auto& entry) { return entry.second.process.pid == 0; }));
  v1::TenantLimits& limits = *response.mutable_tenant_limits();
  limits.set_max_sessions(ledger.limits().sessions);
  limits.set_max_leases(ledger.limits().leases);
  limits.set_max_waiters(ledger.limits().waiters);
  limits.set_max_fds(ledger.limits().fds);
  *limits.mutable_max_ttl() = ToProto(ledger.limits().ttl);
  response.set_max_watchers(ledger.limits().watchers);
}

void DrainPool(Engine& engine, const v1::DrainPoolRequest& request, v1::Pool& response) {
  const PoolId pool = engine.ledger().FindPool(request.pool());
  const PoolState state = request.revoke() ? PoolState::kClosed : PoolState::kCordoned;
  engine.Apply([&](Ledger& ledger) { ledger.SetState(pool, state); });
  response = ToProto(engine.ledger(), pool);
}

void UndrainPool(Engine& engine, const v1::UndrainPoolRequest& request, v1::Pool& response) {
  const PoolId pool = engine.ledger().FindPool(request.pool());
  engine.Apply([&](Ledger& ledger) { ledger.SetState(pool, PoolState::kOpen); });
  response = ToProto(engine.ledger(), pool);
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
  CheckLabel("namespace", request.namespace_());
  return {.pool = ledger.FindPool(request.pool()),
          .size = request.size_bytes(),
          .tenant = request.tenant().empty() ? default_tenant : ParseTenant(request.tenant()),
          .name = request.name(),
          .ttl = request.has_ttl() ? TtlFromProto(request.ttl()) : ledger.lease_ttl(),
          .space = request.namespace_()};
}

void SetQuota(Engine& engine, const v1::SetQuotaRequest& request, v1::Quota& response) {
  engine.Apply([&](Ledger& ledger) {
    ledger.SetQuota(ledger.FindPool(request.pool()), request.tenant(), request.limit_bytes());
  });
  const Ledger& ledger = engine.ledger();
  const std::string& pool = ledger.pool(ledger.FindPool(request.pool())).spec().name;
  response = QuotaToProto(ledger, Rules::KeyOf(pool, request.tenant()));
}

void DeleteQuota(Engine& engine, const v1::DeleteQuotaRequest& request,
                 google::protobuf::Empty& /*response*/) {
  engine.Apply([&](Ledger& ledger) {
    ledger.SetQuota(ledger.FindPool(request.pool()), request.tenant(), std::nullopt);
  });
}

void CreateShare(Engine& engine, const v1::CreateShareRequest& request, v1::Share& response) {
  const Rules::Share share = Rules::ShareOf(request.tenant(), request.other_tenant());
  engine.Apply([&](Ledger& ledger) { ledger.SetShare(share.first, share.second, true); });
  response = ShareToProto(engine.ledger(), share);
}

void DeleteShare(Engine& engine, const v1::DeleteShareRequest& request,
                 google::protobuf::Empty& /*response*/) {
  engine.Apply(
      [&](Ledger& ledger) { ledger.SetShare(request.tenant(), request.other_tenant(), false); });
}

}  // namespace commpool::daemon
