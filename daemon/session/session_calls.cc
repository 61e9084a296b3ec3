#include "daemon/session/session_calls.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "daemon/text.h"

namespace commpool::daemon {
namespace {

constexpr int kMaxCommunicators = 256;
// As many ids as surely fit in a packet. The rest follow as these are released.
constexpr int kMaxRevokedInNews = 6000;

std::vector<SlabReturn> FromProto(const google::protobuf::RepeatedPtrField<v1::SlabReturn>& slabs) {
  std::vector<SlabReturn> returns;
  returns.reserve(slabs.size());
  for (const v1::SlabReturn& slab : slabs) {
    returns.push_back({LeaseId{slab.lease_id()}, slab.unclean()});
  }
  return returns;
}

GroupLabel FromProto(const v1::GroupLabel& group) {
  CheckLabel("the group's name", group.name());
  CheckLabel("the job's name", group.job());
  const std::uint32_t size = std::max(group.size(), 1U);
  if (group.rank() >= size) {
    throw Failure(Code::kInvalidArgument, "a group of ", size, " has no rank ", group.rank());
  }
  return {group.id(), group.name(), group.job(), group.rank(), size};
}

Origin FromProto(v1::SlabOrigin origin) {
  if (!v1::SlabOrigin_IsValid(origin)) {
    throw Failure(Code::kInvalidArgument, "unknown slab origin ", static_cast<int>(origin));
  }
  return origin == v1::SLAB_ORIGIN_CLIENT ? Origin::kClient : Origin::kDaemon;
}

Duration TimeoutOf(std::uint64_t milliseconds) {
  constexpr std::uint64_t kLongest = kMaxDuration / std::chrono::milliseconds(1);
  return std::chrono::milliseconds(std::min(milliseconds, kLongest));
}

}  // namespace

v1::SessionReply ErrorReply(std::uint64_t id, const Failure& failure) {
  v1::SessionReply reply;
  reply.set_id(id);
  reply.mutable_error()->set_code(static_cast<v1::ErrorCode>(failure.code()));
  reply.mutable_error()->set_message(Printable(failure.what()));
  return reply;
}

SessionCalls::SessionCalls(Engine& engine, std::uint64_t daemon_id, int pid, std::string tenant,
                           Send send)
    : engine_(engine),
      daemon_id_(daemon_id),
      pid_(pid),
      tenant_(std::move(tenant)),
      send_(std::move(send)) {}

void SessionCalls::Handle(Packet& packet) {
  v1::SessionRequest request;
  v1::SessionReply reply;
  try {
    // Even if it fails, this usually finds the id, which comes first.
    const bool parsed =
        request.ParseFromArray(packet.payload.data(), static_cast<int>(packet.payload.size()));
    if (session_) engine_.Apply([&](Ledger& ledger) { ledger.Heard(*session_); });
    if (packet.too_long) {
      throw Failure(Code::kInvalidArgument, "the request is too long: the most is ",
                    FormatBytes(kMaxPacketBytes));
    }
    if (!parsed) throw Failure(Code::kInvalidArgument, "the packet is not a SessionRequest");
    if (packet.fd_lost && packet.fd) {
      throw Failure(Code::kInvalidArgument, "a request may have at most one fd attached");
    }
    if (packet.fd_lost) {
      throw Failure(Code::kInternal, "the daemon has too many open files to take the attached fd");
    }
    if (!Dispatch(request, packet.fd, reply)) return;
    reply.set_id(request.id());
  } catch (const Failure& failure) {
    reply = ErrorReply(request.id(), failure);
  }
  send_(std::move(reply));
}

void SessionCalls::TakeBack(LeaseId lease) {
  const auto& leases = engine_.ledger().leases();
  const auto found = leases.find(lease);
  if (!session_ || found == leases.end() || found->second.state == LeaseState::kDraining) return;
  const SlabReturn slab{lease, /*unclean=*/true};
  engine_.Apply([&](Ledger& ledger) { ledger.Release(*session_, {&slab, 1}); });
}

bool SessionCalls::Disconnected() {
  if (!session_) return false;
  engine_.Apply([&](Ledger& ledger) {
    if (!ledger.Disconnect(*session_)) session_.reset();
  });
  return session_.has_value();
}

void SessionCalls::Died() {
  if (session_) Close(Cause::kHolderDied);
}

bool SessionCalls::Dispatch(const v1::SessionRequest& request, Fd& fd, v1::SessionReply& reply) {
  if (!session_ && !request.has_hello()) {
    throw Failure(Code::kFailedPrecondition,
                  greeted_ ? "the session has ended" : "the first request must be hello");
  }
  switch (request.call_case()) {
    case v1::SessionRequest::kHello:
      Hello(request.hello(), *reply.mutable_welcome());
      return true;
    case v1::SessionRequest::kHeartbeat:
      Heartbeat(*reply.mutable_news());
      return true;
    case v1::SessionRequest::kOpenPool:
      OpenPool(request.open_pool(), fd, *reply.mutable_pool());
      return true;
    case v1::SessionRequest::kLeaseSlab:
      LeaseSlab(request.id(), request.lease_slab());
      return false;
    case v1::SessionRequest::kDepositSlab:
      DepositSlab(request.deposit_slab(), fd);
      return true;
    case v1::SessionRequest::kRegisterSlab:
      RegisterSlab(request.register_slab());
      return true;
    case v1::SessionRequest::kReleaseSlabs:
      engine_.Apply([&](Ledger& ledger) {
        ledger.Release(*session_, FromProto(request.release_slabs().slabs()));
      });
      return true;
    case v1::SessionRequest::kGoodbye:
      Close(Cause::kReleased);
      return true;
    case v1::SessionRequest::CALL_NOT_SET:
      break;
  }
  throw Failure(Code::kUnsupported, "commpoold " COMMPOOL_VERSION " does not know this call");
}

void SessionCalls::Hello(const v1::Hello& hello, v1::Welcome& welcome) {
  if (greeted_) throw Failure(Code::kFailedPrecondition, "a connection says hello only once");
  if (hello.protocol_version() == 0) {
    throw Failure(Code::kUnsupported, "there is no protocol version 0: commpoold ",
                  COMMPOOL_VERSION, " speaks version ", kProtocolVersion);
  }
  greeted_ = true;
  engine_.Apply([&](Ledger& ledger) { session_ = ledger.OpenSession(pid_, tenant_); });
  welcome.set_protocol_version(std::min(hello.protocol_version(), kProtocolVersion));
  welcome.set_daemon_version(COMMPOOL_VERSION);
  welcome.set_lease_ttl_ms(engine_.ledger().lease_ttl() / std::chrono::milliseconds(1));
  welcome.set_daemon_id(daemon_id_);
}

void SessionCalls::Heartbeat(v1::News& news) {
  for (const LeaseId lease : engine_.ledger().RevokedLeases(*session_)) {
    if (news.revoked_lease_ids_size() == kMaxRevokedInNews) break;
    news.add_revoked_lease_ids(Number(lease));
  }
}

void SessionCalls::OpenPool(const v1::OpenPool& open, const Fd& shown, v1::PoolAccess& access) {
  const PoolId pool = engine_.ledger().FindPool(open.pool());
  const Device& device = engine_.device(pool);
  if (shown && !MayLease(pool)) {
    device.CheckAccess(shown.get());
    shown_.insert(pool);
  }
  access.set_granularity_bytes(device.info().granularity);
  access.set_limit_bytes(engine_.ledger().pool(pool).spec().limit);
  if (!MayLease(pool)) access.set_device_node(device.Node());
}

void SessionCalls::LeaseSlab(std::uint64_t id, const v1::LeaseSlab& lease) {
  const PoolId pool = engine_.ledger().FindPool(lease.pool());
  if (!MayLease(pool)) {
    throw Failure(Code::kPermissionDenied, "cannot lease on ", lease.pool(),
                  ": this session has not shown an fd of ", engine_.device(pool).Node().native());
  }
  SessionRequest request{.session = *session_,
                         .pool = pool,
                         .size = lease.size_bytes(),
                         .group = FromProto(lease.group()),
                         .origin = FromProto(lease.origin()),
                         .timeout = TimeoutOf(lease.timeout_ms()),
                         .trade = FromProto(lease.trade())};
  engine_.Request(std::move(request), [this, id](Engine::Answer answer) {
    if (const auto* failure = std::get_if<const Failure*>(&answer)) {
      send_(ErrorReply(id, **failure));
      return;
    }
    const Lease& granted = *std::get<const Lease*>(answer);
    v1::SessionReply reply;
    reply.set_id(id);
    reply.mutable_grant()->set_lease_id(Number(granted.id));
    reply.mutable_grant()->set_size_bytes(granted.size);
    send_(std::move(reply));
  });
}

void SessionCalls::DepositSlab(const v1::DepositSlab& deposit, Fd& fd) {
  if (!fd) throw Failure(Code::kInvalidArgument, "a deposit needs the slab's fd attached");
  engine_.Apply([&](Ledger& ledger) {
    const SlabId slab = ledger.Deposit(*session_, LeaseId{deposit.lease_id()});
    engine_.slabs().Adopt(slab, std::move(fd));
  });
}

void SessionCalls::RegisterSlab(const v1::RegisterSlab& registration) {
  const auto& names = registration.communicators();
  if (names.size() > kMaxCommunicators) {
    throw Failure(Code::kInvalidArgument, "a slab may have at most ", kMaxCommunicators,
                  " communicators, not ", names.size());
  }
  for (const std::string& name : names) CheckLabel("a communicator's name", name);
  engine_.Apply([&](Ledger& ledger) {
    ledger.Register(*session_, LeaseId{registration.lease_id()},
                    static_cast<Registration>(registration.registration()),
                    {names.begin(), names.end()});
  });
}

void SessionCalls::Close(Cause cause) {
  engine_.Apply([&](Ledger& ledger) { ledger.CloseSession(*session_, cause); });
  session_.reset();
}

bool SessionCalls::MayLease(PoolId pool) const {
  return !engine_.device(pool).info().is_gpu || shown_.contains(pool);
}

}  // namespace commpool::daemon
