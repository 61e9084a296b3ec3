#include "daemon/session/session_calls.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "daemon/base/text.h"
#include "daemon/session/from_proto.h"

namespace commpool::daemon {
namespace {

constexpr int kMaxCommunicators = 256;
// The names are only for operators to read, and must not be a way to fill the daemon's memory.
constexpr std::size_t kMaxCommunicatorBytes = 2048;
constexpr std::size_t kBytesBesideAName = 32;
// As many as surely fit in a packet. The rest of the revoked follow as these are released.
constexpr int kMaxRevokedInNews = 6000;
constexpr std::size_t kMaxHoldsInPage = 2000;
constexpr int kMaxGroupUses = 256;
constexpr int kMaxRegionUses = 64;
// The rest follow as these are unmapped.
constexpr int kMaxUnwantedInNews = 512;
// Their slabs stay idle in any number, and each has one of the daemon's fds.
constexpr Bytes kLeastChunk = 2 << 20;

}  // namespace

SessionCalls::SessionCalls(Engine& engine, SessionRegistry& registry, Peer peer, Send send,
                           Task evict)
    : engine_(engine),
      registry_(registry),
      peer_(std::move(peer)),
      send_(std::move(send)),
      evict_(std::move(evict)) {}

void SessionCalls::Handle(Packet& packet) {
  v1::SessionRequest request;
  Outgoing answer;
  try {
    // Even if it fails, this usually finds the id, which comes first.
    const bool parsed =
        request.ParseFromArray(packet.payload.data(), static_cast<int>(packet.payload.size()));
    if (session_)
      engine_.Apply([&](Ledger& ledger) { ledger.Heartbeat(*session_, request.has_heartbeat()); });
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
    if (!Dispatch(request, packet.fd, answer)) return;
    answer.reply.set_id(request.id());
  } catch (const Failure& failure) {
    answer = {ErrorReply(request.id(), failure)};
  }
  send_(std::move(answer));
}

void SessionCalls::TakeBack(LeaseId lease) {
  if (!session_) return;
  const auto session = engine_.ledger().sessions().find(*session_);
  if (session == engine_.ledger().sessions().end() || !session->second.leases.contains(lease)) {
    return;
  }
  const SlabReturn slab{lease, /*unclean=*/true};
  engine_.Apply([&](Ledger& ledger) { ledger.Release(*session_, {&slab, 1}); });
}

void SessionCalls::Disconnected() {
  if (session_) registry_.Disconnected(*session_);
}

bool SessionCalls::Dispatch(const v1::SessionRequest& request, Fd& fd, Outgoing& answer) {
  if (!session_ && !request.has_hello()) {
    throw Failure(Code::kFailedPrecondition, "the first request must be hello");
  }
  v1::SessionReply& reply = answer.reply;
  switch (request.call_case()) {
    case v1::SessionRequest::kHello:
      Hello(request.hello(), *reply.mutable_welcome());
      return true;
    case v1::SessionRequest::kHeartbeat:
      Heartbeat(request.heartbeat(), *reply.mutable_news());
      return true;
    case v1::SessionRequest::kOpenPool:
      OpenPool(request.open_pool(), fd, *reply.mutable_pool());
      return true;
    case v1::SessionRequest::kLeaseSlab:
      LeaseSlab(request.id(), request.lease_slab());
      return false;
    case v1::SessionRequest::kClaimRoom:
      ClaimRoom(request.id(), request.claim_room());
      return false;
    case v1::SessionRequest::kResizeClaim:
      return ResizeClaim(request.id(), request.resize_claim());
    case v1::SessionRequest::kParkChunk:
      return ParkChunk(request.id(), request.park_chunk());
    case v1::SessionRequest::kUnmapSlabs:
      UnmapSlabs(request.unmap_slabs());
      return true;
    case v1::SessionRequest::kGetDemand:
      GetDemand(request.get_demand(), *reply.mutable_demand());
      return true;
    case v1::SessionRequest::kCreateBuffer:
      CreateBuffer(request.id(), request.create_buffer());
      return false;
    case v1::SessionRequest::kJoinDraft:
      answer = JoinDraft(request.join_draft());
      return true;
    case v1::SessionRequest::kOpenBuffer:
      OpenBuffer(request.id(), request.open_buffer());
      return false;
    case v1::SessionRequest::kPublishBuffer:
      PublishBuffer(request.publish_buffer(), fd);
      return true;
    case v1::SessionRequest::kUnlinkBuffer:
      UnlinkBuffer(request.unlink_buffer());
      return true;
    case v1::SessionRequest::kFetchDoor:
      answer.lease =
          engine_.ledger().FindHeld(*session_, LeaseId{request.fetch_door().lease_id()}).id;
      answer.attachment = Outgoing::Attachment::kDoor;
      return true;
    case v1::SessionRequest::kDepositSlab:
      DepositSlab(request.id(), request.deposit_slab(), fd);
      return false;
    case v1::SessionRequest::kRegisterSlab:
      RegisterSlab(request.register_slab());
      return true;
    case v1::SessionRequest::kAbandonSlab:
      engine_.Apply([&](Ledger& ledger) {
        ledger.Abandon(*session_, LeaseId{request.abandon_slab().lease_id()});
      });
      return true;
    case v1::SessionRequest::kReleaseSlabs:
      engine_.Apply([&](Ledger& ledger) {
        ledger.Release(*session_, FromProto(request.release_slabs().slabs()));
      });
      return true;
    case v1::SessionRequest::kListHolds:
      ListHolds(request.list_holds(), *reply.mutable_holds());
      return true;
    case v1::SessionRequest::kCancel:
      Cancel(request.cancel());
      return true;
    case v1::SessionRequest::kAnnounceExit:
      registry_.NoteExiting(*session_);
      return true;
    case v1::SessionRequest::kGoodbye:
      registry_.Goodbye(*session_);
      session_.reset();
      return true;
    case v1::SessionRequest::CALL_NOT_SET:
      break;
  }
  throw Failure(Code::kUnsupported, "commpoold " COMMPOOL_VERSION " does not know this call");
}

void SessionCalls::Hello(const v1::Hello& hello, v1::Welcome& welcome) {
  if (!peer_) throw Failure(Code::kFailedPrecondition, "a connection says hello only once");
  CheckLabel("the namespace", hello.namespace_());
  CheckLabel("the job's name", hello.job());
  space_ = hello.namespace_();
  job_ = hello.job();
  session_ = registry_.Join(*std::exchange(peer_, std::nullopt), hello.session_token(),
                            hello.exec_lock(), evict_);
  welcome.set_protocol_version(kProtocolVersion);
  welcome.set_daemon_version(COMMPOOL_VERSION);
  welcome.set_lease_ttl_ms(engine_.ledger().lease_ttl() / std::chrono::milliseconds(1));
  welcome.set_has_regions(true);
  welcome.set_has_versions(true);
  welcome.set_daemon_id(engine_.daemon_id());
  welcome.set_session_token(engine_.ledger().sessions().at(*session_).process.token);
}

void SessionCalls::Heartbeat(const v1::Heartbeat& heartbeat, v1::News& news) {
  GroupUses uses;
  for (int i = 0; i < std::min(heartbeat.groups_size(), kMaxGroupUses); ++i) {
    const v1::GroupUse& use = heartbeat.groups(i);
    uses[{use.group_id(), use.rank()}] = {use.live_bytes(), use.peak_live_bytes()};
  }
  engine_.Apply([&](Ledger& ledger) { ledger.NoteUses(*session_, std::move(uses)); });
  for (const LeaseId lease : engine_.ledger().sessions().at(*session_).revoked) {
    if (news.revoked_lease_ids_size() == kMaxRevokedInNews) break;
    news.add_revoked_lease_ids(Number(lease));
  }
  news.set_lease_ttl_ms(engine_.ledger().lease_ttl() / std::chrono::milliseconds(1));
  NoteRegions(heartbeat);
  NoteKeptSlabs(heartbeat, news);
}

void SessionCalls::NoteRegions(const v1::Heartbeat& heartbeat) {
  std::vector<RegionUse> regions;
  for (int i = 0; i < std::min(heartbeat.regions_size(), kMaxRegionUses); ++i) {
    const v1::RegionUse& use = heartbeat.regions(i);
    try {
      regions.push_back(FromProto(use, engine_.ledger().FindPool(use.pool())));
    } catch (const Failure&) {
      continue;  // Its requests get the error. The session still needs its news.
    }
    if (use.switch_is_new() && use.has_last_switch()) engine_.NoteSwitch(*session_, regions.back());
  }
  engine_.Apply([&](Ledger& ledger) { ledger.NoteRegions(*session_, std::move(regions)); });
}

void SessionCalls::NoteKeptSlabs(const v1::Heartbeat& heartbeat, v1::News& news) {
  if (!heartbeat.keeps_slabs()) {
    return engine_.Apply([&](Ledger& ledger) { ledger.NoteKeepsNothing(*session_); });
  }
  for (const auto& [id, lease] : engine_.ledger().sessions().at(*session_).leases) {
    if (news.unpublished_lease_ids_size() == kMaxUnwantedInNews) break;
    if (lease->version && !lease->draft && !lease->published && lease->IsWriters({*session_})) {
      news.add_unpublished_lease_ids(Number(id));
    }
  }
  for (const Pool& pool : engine_.ledger().pools()) {
    for (const SlabId slab : pool.mappings().UnwantedOf(*session_)) {
      if (news.unwanted_slab_ids_size() == kMaxUnwantedInNews) return;
      news.add_unwanted_slab_ids(Number(slab));
    }
  }
}

void SessionCalls::OpenPool(const v1::OpenPool& open, const Fd& shown, v1::PoolAccess& access) {
  const PoolId pool = engine_.ledger().FindPool(open.pool());
  const Device& device = engine_.device(pool);
  if (shown && !MayUse(pool)) {
    device.CheckAccess(shown.get());
    shown_.insert(pool);
  }
  access.set_granularity_bytes(device.info().granularity);
  const Pool& in = engine_.ledger().pool(pool);
  const std::string& tenant = engine_.ledger().sessions().at(*session_).process.tenant;
  const Bytes limit = in.spec().limit;
  const Bytes quota = engine_.ledger().policy().QuotaOf(in.spec().name, tenant).value_or(limit);
  access.set_limit_bytes(limit);
  access.set_taken_bytes(
      std::max(in.held(), limit - std::min(limit, quota) + in.ChargedTo(tenant)));
  if (!MayUse(pool)) access.set_device_node(device.Node());
}

template <typename Request>
void SessionCalls::Ask(std::uint64_t id, Request request, bool to_read) {
  bool grows = false;
  if constexpr (requires { request.into; }) grows = request.into.has_value();
  const std::optional<LeaseId> unanswered =
      engine_.Request(std::move(request), [this, id, to_read, grows](Engine::Answer answer) {
        waiting_.erase(id);
        if (const auto* failure = std::get_if<const Failure*>(&answer)) {
          return send_({ErrorReply(id, **failure)});
        }
        if (grows) return send_(PlainReply(id));
        const Lease& lease = *std::get<const Lease*>(answer);
        Outgoing grant = GrantReply(id, engine_.ledger(), lease, to_read && !lease.writable);
        if (lease.draft) {
          grant.reply.mutable_grant()->set_warning(
              engine_.ledger().DescribeRival(lease).value_or(""));
        }
        send_(std::move(grant));
      });
  if (unanswered) waiting_[id] = *unanswered;
}

void SessionCalls::LeaseSlab(std::uint64_t id, const v1::LeaseSlab& lease) {
  Ask(id,
      SessionRequest{.session = *session_,
                     .pool = UsablePool(lease.pool()),
                     .size = lease.size_bytes(),
                     .group = FromProto(lease.group()),
                     .origin = FromProto(lease.origin()),
                     .timeout = DurationOf(lease.timeout_ms()),
                     .trade = FromProto(lease.trade()),
                     .claim = OptionalId(lease.claim_id())},
      /*to_read=*/false);
}

void SessionCalls::ClaimRoom(std::uint64_t id, const v1::ClaimRoom& claim) {
  GroupLabel group = FromProto(claim.group());
  if (group.id == 0 && group.name.empty()) group = {.job = group.job};
  SessionRequest request{.session = *session_,
                         .pool = UsablePool(claim.pool()),
                         .size = claim.size_bytes(),
                         .group = std::move(group),
                         .timeout = DurationOf(claim.timeout_ms()),
                         .kind = FromProto(claim.use()),
                         .gang = {claim.party_size(), claim.party_ticket()},
                         .for_slab = claim.slab_bytes(),
                         .priority = claim.priority(),
                         .parked = std::min(claim.parked_bytes(), kMaxSize)};
  SetSource(engine_.ledger(), claim.source(), request);
  Ask(id, std::move(request), /*to_read=*/false);
}

bool SessionCalls::ResizeClaim(std::uint64_t id, const v1::ResizeClaim& resize) {
  const Lease& claim = engine_.ledger().FindResizable(*session_, LeaseId{resize.lease_id()});
  const PoolSpec& pool = engine_.ledger().pool(claim.pool).spec();
  CheckSize(resize.size_bytes());
  const Bytes size = RoundUp(resize.size_bytes(), pool.granularity);
  if (size <= claim.size) {
    engine_.Apply(
        [&](Ledger& ledger) { ledger.Shrink(*session_, claim.id, size, resize.leaving()); });
    return true;
  }
  if (resize.leaving())
    throw Failure(Code::kInvalidArgument, "a claim that is being released cannot grow");
  if (size > pool.limit) {
    throw Failure(Code::kOutOfMemory, "cannot grow to ", FormatBytes(size), " on ", pool.name,
                  ": that is more than the pool's limit of ", FormatBytes(pool.limit),
                  ". Ask for less, or raise the limit.");
  }
  SessionRequest request{.session = *session_,
                         .pool = claim.pool,
                         .size = size - claim.size,
                         .group = claim.group,
                         .timeout = DurationOf(resize.timeout_ms()),
                         .kind = claim.kind,
                         .into = claim.id};
  SetSource(engine_.ledger(), resize.source(), request);
  Ask(id, std::move(request), /*to_read=*/false);
  return false;
}

bool SessionCalls::ParkChunk(std::uint64_t id, const v1::ParkChunk& park) {
  const Ledger& ledger = engine_.ledger();
  const PoolId gpu = UsablePool(park.gpu());
  if (!ledger.pool(gpu).spec().is_gpu || park.size_bytes() < kLeastChunk) {
    throw Failure(Code::kInvalidArgument, "only a GPU's chunk of at least ",
                  FormatBytes(kLeastChunk), " can be parked");
  }
  const PoolId host = ledger.FindPool("host");
  const Lease wanted{.size = park.size_bytes(),
                     .tenant = ledger.sessions().at(*session_).process.tenant,
                     .parked_from = gpu};
  if (park.only_idle() && !ledger.pool(host).HasWarm(wanted)) return true;
  Ask(id,
      SessionRequest{.session = *session_,
                     .pool = host,
                     .size = park.size_bytes(),
                     .group = FromProto(park.label()),
                     .timeout = DurationOf(park.timeout_ms()),
                     .kind = Kind::kParked,
                     .claim = OptionalId(park.claim_id()),
                     .parked_from = gpu},
      /*to_read=*/false);
  return false;
}

void SessionCalls::UnmapSlabs(const v1::UnmapSlabs& unmap) {
  std::vector<SlabId> slabs;
  for (const std::uint64_t slab : unmap.slab_ids()) slabs.push_back(SlabId{slab});
  engine_.Apply([&](Ledger& ledger) { ledger.Unmap(*session_, slabs); });
}

void SessionCalls::GetDemand(const v1::GetDemand& get, v1::Demand& demand) const {
  const PoolId pool = UsablePool(get.pool());
  demand.set_wanted(engine_.ledger().IsWanted(*session_, pool));
  demand.set_returning_bytes(engine_.ledger().Returning(*session_, pool, get.leaving_bytes()));
}

void SessionCalls::CreateBuffer(std::uint64_t id, const v1::CreateBuffer& create) {
  SessionRequest request{.session = *session_,
                         .pool = UsablePool(create.pool()),
                         .size = create.size_bytes(),
                         .group = {.job = job_},
                         .timeout = DurationOf(create.timeout_ms()),
                         .kind = create.handoff() ? Kind::kHandoff : Kind::kBuffer,
                         .name = CheckedName(create.name()),
                         .space = space_,
                         .ttl = DurationOf(create.ttl_ms())};
  if (create.has_version()) {
    if (create.handoff()) throw Failure(Code::kInvalidArgument, "a hand-off has no version");
    const std::uint64_t now =
        std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
    request.kind = Kind::kVersion;
    request.version = Version{create.version().number(), now};
  }
  Ask(id, std::move(request), /*to_read=*/false);
}

Outgoing SessionCalls::JoinDraft(const v1::JoinDraft& join) {
  Outgoing grant;
  engine_.Apply([&](Ledger& ledger) {
    const Lease& draft = ledger.Join(*session_, UsablePool(join.pool()), CheckedName(join.name()),
                                     LeaseId{join.lease_id()}, space_);
    grant = GrantReply(0, ledger, draft, /*reader=*/false);
  });
  return grant;
}

void SessionCalls::OpenBuffer(std::uint64_t id, const v1::OpenBuffer& open) {
  const OpenMode mode = FromProto(open.mode());
  OpenRequest request{*session_, UsablePool(open.pool()),       CheckedName(open.name()),
                      mode,      DurationOf(open.timeout_ms()), space_};
  if (open.has_newer_than()) request.newer_than = Version{open.newer_than().number()};
  Ask(id, std::move(request), /*to_read=*/mode != OpenMode::kAttach);
}

void SessionCalls::PublishBuffer(const v1::PublishBuffer& publish, Fd& door) {
  engine_.Apply([&](Ledger& ledger) {
    const Lease& lease = ledger.FindHeld(*session_, LeaseId{publish.lease_id()});
    const bool needs_door = lease.kind == Kind::kHandoff && !lease.published;
    if (needs_door && !door)
      throw Failure(Code::kInvalidArgument, "publishing a hand-off needs its socket attached");
    ledger.Publish(*session_, lease.id, publish.writable() && !lease.version);
    if (needs_door) engine_.slabs().AdoptDoor(lease.slab, std::move(door));
  });
}

void SessionCalls::UnlinkBuffer(const v1::UnlinkBuffer& unlink) {
  engine_.Apply([&](Ledger& ledger) {
    ledger.Unlink(*session_, UsablePool(unlink.pool()), CheckedName(unlink.name()),
                  OptionalId(unlink.lease_id()), space_);
  });
}

void SessionCalls::DepositSlab(std::uint64_t id, const v1::DepositSlab& deposit, Fd& fd) {
  if (!fd) throw Failure(Code::kInvalidArgument, "a deposit needs the slab's fd attached");
  const Lease& lease = engine_.ledger().CheckDeposit(*session_, LeaseId{deposit.lease_id()});
  if (!checking_->insert(lease.id).second) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(lease.id), " already has its slab");
  }
  const auto checked = [this, id, lease = lease.id, alive = std::weak_ptr(checking_)](
                           Fd& slab, const std::optional<Failure>& wrong) {
    if (alive.expired()) return;
    checking_->erase(lease);
    try {
      if (wrong) throw Failure(*wrong);
      engine_.Apply([&](Ledger& ledger) {
        engine_.slabs().Adopt(ledger.Deposit(*session_, lease), std::move(slab));
      });
      send_(PlainReply(id));
    } catch (const Failure& failure) {
      send_({ErrorReply(id, failure)});
    }
  };
  engine_.slabs().Check(lease.slab, engine_.device(lease.pool), lease.size, std::move(fd), checked);
}

void SessionCalls::RegisterSlab(const v1::RegisterSlab& registration) {
  if (registration.communicators_size() > kMaxCommunicators) {
    throw Failure(Code::kInvalidArgument, "a slab may have at most ", kMaxCommunicators,
                  " communicators, not ", registration.communicators_size());
  }
  std::vector<std::string> names;
  std::size_t bytes = 0;
  for (const std::string& name : registration.communicators()) {
    CheckLabel("a communicator's name", name);
    bytes += kBytesBesideAName + name.size();
    if (bytes <= kMaxCommunicatorBytes) names.push_back(name);
  }
  engine_.Apply([&](Ledger& ledger) {
    ledger.Register(*session_, LeaseId{registration.lease_id()},
                    static_cast<Registration>(registration.registration()), std::move(names));
  });
}

void SessionCalls::ListHolds(const v1::ListHolds& list, v1::Holds& holds) const {
  std::vector<const Lease*> leases;
  for (const auto& [id, lease] : engine_.ledger().sessions().at(*session_).leases) {
    if (Number(id) > list.after_lease_id()) leases.push_back(lease);
  }
  std::ranges::sort(leases, {}, &Lease::id);
  leases.resize(std::min(leases.size(), kMaxHoldsInPage));
  for (const Lease* lease : leases) {
    v1::Hold& hold = *holds.add_holds();
    hold.set_lease_id(Number(lease->id));
    hold.set_count(std::ranges::find(lease->holds, *session_, &Hold::session)->count);
    hold.set_wants_fd((lease->linked || lease->draft) && !lease->has_slab);
  }
}

void SessionCalls::Cancel(const v1::Cancel& cancel) {
  const auto found = waiting_.find(cancel.request_id());
  if (found == waiting_.end()) return;
  engine_.Apply(
      [&, request = found->second](Ledger& ledger) { ledger.Cancel(*session_, request); });
}

bool SessionCalls::MayUse(PoolId pool) const {
  return !engine_.device(pool).info().is_gpu || shown_.contains(pool);
}

PoolId SessionCalls::UsablePool(const std::string& name) const {
  const PoolId pool = engine_.ledger().FindPool(name);
  if (!MayUse(pool)) {
    throw Failure(Code::kPermissionDenied, "cannot lease on ", name,
                  ": this session has not shown an fd of ", engine_.device(pool).Node().native());
  }
  return pool;
}

}  // namespace commpool::daemon
