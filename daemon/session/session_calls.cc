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

// One request. Its handler throws, fills `answer` in, or sets `later` and answers by other means.
struct Call {
  const Ledger& ledger() const { return caller.engine.ledger(); }
  SessionId session() const { return *caller.session; }
  const Ledger::Session& account() const { return ledger().sessions().at(session()); }
  const std::string& space() const { return caller.hello.namespace_(); }
  const std::string& job() const { return caller.hello.job(); }
  void Apply(const auto& change) const { caller.engine.Apply(change); }

  bool MayUse(PoolId pool) const {
    return !caller.engine.device(pool).info().is_gpu || caller.shown.contains(pool);
  }
  PoolId UsablePool(const std::string& name) const {
    const PoolId pool = ledger().FindPool(name);
    if (MayUse(pool)) return pool;
    throw Failure(Code::kPermissionDenied, "cannot lease on ", name,
                  ": this session has not shown an fd of ",
                  caller.engine.device(pool).Node().native());
  }

  Caller& caller;
  Fd& fd;
  std::uint64_t id = 0;
  Outgoing answer;
  bool later = false;
};

// A client of version 1 shows only the message, so its advice goes there.
void SendError(const Caller& caller, std::uint64_t id, const Failure& why) {
  const bool whole = caller.hello.protocol_version() == 1;
  caller.send({ErrorReply(
      id, whole ? Failure(why.code(), why.what()).SetDeviceFull(why.device_full()) : why)});
}

template <typename Request>
void Ask(Call& call, Request request, bool to_read = false) {
  const auto on_answer = [&caller = call.caller, id = call.id, to_read](Engine::Answer answer) {
    caller.waiting.erase(id);
    if (const auto* why = std::get_if<const Failure*>(&answer)) return SendError(caller, id, **why);
    const Lease* lease = std::get<const Lease*>(answer);
    if (lease == nullptr) return caller.send(PlainReply(id));
    const Ledger& ledger = caller.engine.ledger();
    Outgoing grant = GrantReply(id, ledger, *lease, to_read && !lease->writable);
    if (lease->draft())
      grant.reply.mutable_grant()->set_warning(ledger.DescribeRival(*lease).value_or(""));
    caller.send(std::move(grant));
  };
  const std::optional<LeaseId> unanswered =
      call.caller.engine.Request(std::move(request), on_answer);
  if (unanswered) call.caller.waiting[call.id] = *unanswered;
  call.later = true;
}

void Serve(Call& call, const v1::Hello& hello) {
  Caller& caller = call.caller;
  if (!caller.peer) throw Failure(Code::kFailedPrecondition, "a connection says hello only once");
  CheckLabel("the namespace", hello.namespace_());
  CheckLabel("the job's name", hello.job());
  caller.hello = hello;
  caller.hello.DiscardUnknownFields();  // They could be as large as a packet.
  caller.session = caller.registry.Join(*std::exchange(caller.peer, std::nullopt),
                                        hello.session_token(), hello.exec_lock(), caller.evict);
  v1::Welcome& welcome = *call.answer.reply.mutable_welcome();
  welcome.set_protocol_version(kProtocolVersion);
  welcome.set_daemon_version(COMMPOOL_VERSION);
  welcome.set_lease_ttl_ms(call.ledger().lease_ttl() / std::chrono::milliseconds(1));
  welcome.set_has_regions(true);
  welcome.set_has_versions(true);
  welcome.set_daemon_id(caller.engine.daemon_id());
  welcome.set_session_token(call.account().process.token);
}

std::vector<RegionUse> RegionsIn(const Call& call, const v1::Heartbeat& heartbeat) {
  std::vector<RegionUse> regions;
  for (int i = 0; i < std::min(heartbeat.regions_size(), kMaxRegionUses); ++i) {
    const v1::RegionUse& use = heartbeat.regions(i);
    try {
      regions.push_back(FromProto(use, call.ledger().FindPool(use.pool()), call.job()));
    } catch (const Failure&) {
      continue;  // Its requests get the error. The session still needs its news.
    }
    if (use.switch_is_new() && use.has_last_switch())
      call.caller.engine.NoteSwitch(call.session(), regions.back());
  }
  return regions;
}

void AddUnwanted(const Call& call, v1::News& news) {
  for (const auto& [id, lease] : call.account().leases) {
    if (news.unpublished_lease_ids_size() == kMaxUnwantedInNews) break;
    if (lease->version && lease->naming == Naming::kNone && lease->IsWriters({call.session()})) {
      news.add_unpublished_lease_ids(Number(id));
    }
  }
  for (const Pool& pool : call.ledger().pools()) {
    for (const SlabId slab : pool.mappings().UnwantedOf(call.session())) {
      if (news.unwanted_slab_ids_size() == kMaxUnwantedInNews) return;
      news.add_unwanted_slab_ids(Number(slab));
    }
  }
}

void Serve(Call& call, const v1::Heartbeat& heartbeat) {
  GroupUses uses;
  for (int i = 0; i < std::min(heartbeat.groups_size(), kMaxGroupUses); ++i) {
    const v1::GroupUse& use = heartbeat.groups(i);
    uses[{use.group_id(), use.rank()}] = {use.live_bytes(), use.peak_live_bytes()};
  }
  call.Apply([&](Ledger& ledger) {
    ledger.NoteUses(call.session(), std::move(uses), RegionsIn(call, heartbeat));
    if (!heartbeat.keeps_slabs()) ledger.NoteKeepsNothing(call.session());
  });
  v1::News& news = *call.answer.reply.mutable_news();
  for (const LeaseId lease : call.account().revoked) {
    if (news.revoked_lease_ids_size() == kMaxRevokedInNews) break;
    news.add_revoked_lease_ids(Number(lease));
  }
  news.set_lease_ttl_ms(call.ledger().lease_ttl() / std::chrono::milliseconds(1));
  std::set<PoolId> pools;
  for (const RegionUse& region : call.account().regions) pools.insert(region.pool);
  news.set_wanted(std::ranges::any_of(
      pools, [&](PoolId pool) { return call.ledger().IsWanted(call.session(), pool); }));
  if (heartbeat.keeps_slabs()) AddUnwanted(call, news);
}

void Serve(Call& call, const v1::OpenPool& open) {
  const PoolId pool = call.ledger().FindPool(open.pool());
  const Device& device = call.caller.engine.device(pool);
  if (call.fd && !call.MayUse(pool)) {
    device.CheckAccess(call.fd.get());
    call.caller.shown.insert(pool);
  }
  const Pool& in = call.ledger().pool(pool);
  const std::string& tenant = call.account().process.tenant;
  const Bytes limit = in.spec().limit;
  const Bytes quota = call.ledger().policy().QuotaOf(in.spec().name, tenant).value_or(limit);
  v1::PoolAccess& access = *call.answer.reply.mutable_pool();
  access.set_granularity_bytes(device.info().granularity);
  access.set_limit_bytes(limit);
  access.set_taken_bytes(
      std::max(in.held(), limit - std::min(limit, quota) + in.ChargedTo(tenant)));
  if (!call.MayUse(pool)) access.set_device_node(device.Node());
}

void Serve(Call& call, const v1::LeaseSlab& lease) {
  Ask(call, SessionRequest{.session = call.session(),
                           .pool = call.UsablePool(lease.pool()),
                           .size = lease.size_bytes(),
                           .group = FromProto(lease.group(), call.job()),
                           .origin = FromProto(lease.origin()),
                           .timeout = DurationOf(lease.timeout_ms()),
                           .trade = FromProto(lease.trade()),
                           .claim = OptionalId(lease.claim_id())});
}

void Serve(Call& call, const v1::ClaimRoom& claim) {
  GroupLabel group = FromProto(claim.group(), call.job());
  if (group.id == 0 && group.name.empty()) group = {.job = group.job};
  std::optional<Departure> departure;
  if (const v1::Departure& asked = claim.departure(); claim.has_departure()) {
    departure = {call.UsablePool(asked.gpu()), std::min(asked.leaving_bytes(), kMaxSize),
                 std::min(asked.lead_bytes(), kMaxSize), asked.asked()};
  }
  const auto& regions = claim.lazy_region_ids();
  Ask(call, SessionRequest{.session = call.session(),
                           .pool = call.UsablePool(claim.pool()),
                           .size = claim.size_bytes(),
                           .group = std::move(group),
                           .timeout = DurationOf(claim.timeout_ms()),
                           .kind = FromProto(claim.use()),
                           .claim = OptionalId(claim.source().lease_id()),
                           .gang = {claim.party_size(), claim.party_ticket()},
                           .for_slab = claim.slab_bytes(),
                           .claim_token = claim.source().session_token(),
                           .priority = claim.priority(),
                           .parked = std::min(claim.parked_bytes(), kMaxSize),
                           .departure = departure,
                           .lazy_regions = {regions.begin(), regions.end()},
                           .whole = claim.whole(),
                           .sole = claim.sole()});
}

void Serve(Call& call, const v1::ResizeClaim& resize) {
  Ask(call, ResizeRequest{call.session(), LeaseId{resize.lease_id()}, resize.size_bytes(),
                          resize.leaving(), DurationOf(resize.timeout_ms()),
                          OptionalId(resize.source().lease_id()), resize.source().session_token(),
                          resize.staying_bytes(), resize.lazy()});
}

void Serve(Call& call, const v1::ParkChunk& park) {
  Ask(call, SessionRequest{.session = call.session(),
                           .pool = call.ledger().FindPool("host"),
                           .size = park.size_bytes(),
                           .group = FromProto(park.label(), call.job()),
                           .timeout = DurationOf(park.timeout_ms()),
                           .kind = Kind::kParked,
                           .claim = OptionalId(std::max(park.claim_id(), park.source().lease_id())),
                           .claim_token = park.source().session_token(),
                           .parked_from = call.UsablePool(park.gpu()),
                           .only_idle = park.only_idle(),
                           .idle_wait = DurationOf(park.idle_wait_ms())});
}

void Serve(Call& call, const v1::UnmapSlabs& unmap) {
  std::vector<SlabId> slabs;
  for (const std::uint64_t slab : unmap.slab_ids()) slabs.push_back(SlabId{slab});
  call.Apply([&](Ledger& ledger) { ledger.Unmap(call.session(), slabs); });
}

void Serve(Call& call, const v1::GetDemand& get) {
  const PoolId pool = call.UsablePool(get.pool());
  v1::Demand& demand = *call.answer.reply.mutable_demand();
  demand.set_wanted(call.ledger().IsWanted(call.session(), pool));
  demand.set_returning_bytes(call.ledger().Returning(call.session(), pool, get.leaving_bytes()));
  const auto asked = call.ledger().asks().find({call.session(), pool});
  if (asked != call.ledger().asks().end()) demand.set_asked_bytes(asked->second);
}

// Does nothing if no AwaitDemand is waiting.
void AnswerDemand(Caller& caller) {
  const std::optional<std::uint64_t> id = std::exchange(caller.awaits_demand, std::nullopt);
  if (!id) return;
  Outgoing answer = PlainReply(*id);
  v1::Demand& demand = *answer.reply.mutable_demand();
  const Ledger& ledger = caller.engine.ledger();
  for (const auto& [whom, bytes] : ledger.asks()) {
    if (whom.first != caller.session) continue;
    demand.set_pool(ledger.pool(whom.second).spec().name);
    demand.set_asked_bytes(bytes);
  }
  caller.send(std::move(answer));
}

void Serve(Call& call, const v1::AwaitDemand& /*await*/) {
  Caller& caller = call.caller;
  AnswerDemand(caller);
  call.later = true;
  caller.awaits_demand = call.id;
  caller.on_demand = std::make_shared<Task>([&caller] { AnswerDemand(caller); });
  caller.engine.WhenAsked(call.session(), caller.on_demand);
}

void Serve(Call& call, const v1::CreateBuffer& create) {
  SessionRequest request{.session = call.session(),
                         .pool = call.UsablePool(create.pool()),
                         .size = create.size_bytes(),
                         .group = {.job = call.job()},
                         .timeout = DurationOf(create.timeout_ms()),
                         .kind = create.handoff() ? Kind::kHandoff : Kind::kBuffer,
                         .name = CheckedName(create.name()),
                         .space = call.space(),
                         .ttl = DurationOf(create.ttl_ms())};
  if (create.has_version()) {
    if (create.handoff()) throw Failure(Code::kInvalidArgument, "a hand-off has no version");
    const std::uint64_t now =
        std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
    request.kind = Kind::kVersion;
    request.version = Version{create.version().number(), now, /*run_only=*/create.ttl_ms() == 0};
    if (create.ttl_ms() == 0) {
      constexpr Duration kAfterItsWriter = std::chrono::seconds(600);
      request.ttl = std::min(kAfterItsWriter, call.ledger().limits().ttl);
    }
  }
  Ask(call, std::move(request));
}

void Serve(Call& call, const v1::JoinDraft& join) {
  call.Apply([&](Ledger& ledger) {
    const Lease& draft =
        ledger.Join(call.session(), call.UsablePool(join.pool()), CheckedName(join.name()),
                    LeaseId{join.lease_id()}, call.space());
    call.answer = GrantReply(call.id, ledger, draft, /*reader=*/false);
  });
}

void Serve(Call& call, const v1::OpenBuffer& open) {
  const OpenMode mode = FromProto(open.mode());
  OpenRequest request{call.session(), call.UsablePool(open.pool()),  CheckedName(open.name()),
                      mode,           DurationOf(open.timeout_ms()), call.space()};
  if (open.has_newer_than()) request.newer_than = Version{open.newer_than().number()};
  request.after = open.after_stamp();
  request.keeps_mapping = open.keeps_mapping();
  Ask(call, std::move(request), /*to_read=*/mode != OpenMode::kAttach);
}

void Serve(Call& call, const v1::PublishBuffer& publish) {
  call.Apply([&](Ledger& ledger) {
    const Lease& lease = ledger.FindHeld(call.session(), LeaseId{publish.lease_id()});
    const bool needs_door = lease.kind == Kind::kHandoff && !lease.published();
    if (needs_door && !call.fd)
      throw Failure(Code::kInvalidArgument, "publishing a hand-off needs its socket attached");
    ledger.Publish(call.session(), lease.id, publish.writable());
    if (needs_door) call.caller.engine.slabs().AdoptDoor(lease.slab, std::move(call.fd));
  });
}

void Serve(Call& call, const v1::UnlinkBuffer& unlink) {
  call.Apply([&](Ledger& ledger) {
    ledger.Unlink(call.session(), call.UsablePool(unlink.pool()), CheckedName(unlink.name()),
                  OptionalId(unlink.lease_id()), call.space());
  });
}

void Serve(Call& call, const v1::FetchDoor& fetch) {
  call.answer.lease = call.ledger().FindHeld(call.session(), LeaseId{fetch.lease_id()}).id;
  call.answer.attachment = Outgoing::Attachment::kDoor;
}

void Serve(Call& call, const v1::DepositSlab& deposit) {
  if (!call.fd) throw Failure(Code::kInvalidArgument, "a deposit needs the slab's fd attached");
  Caller& caller = call.caller;
  const Lease& lease = call.ledger().CheckDeposit(call.session(), LeaseId{deposit.lease_id()});
  if (!caller.checking->insert(lease.id).second) {
    throw Failure(Code::kFailedPrecondition, "lease ", Number(lease.id), " already has its slab");
  }
  const auto checked = [&caller, id = call.id, lease = lease.id,
                        alive = std::weak_ptr(caller.checking)](
                           Fd& slab, const std::optional<Failure>& wrong) {
    if (alive.expired() || !caller.session) return;
    caller.checking->erase(lease);
    try {
      if (wrong) throw Failure(*wrong);
      caller.engine.Apply([&](Ledger& ledger) {
        caller.engine.slabs().Adopt(ledger.Deposit(*caller.session, lease), std::move(slab));
      });
      caller.send(PlainReply(id));
    } catch (const Failure& failure) {
      SendError(caller, id, failure);
    }
  };
  caller.engine.slabs().Check(lease.slab, caller.engine.device(lease.pool), lease.size,
                              std::move(call.fd), checked);
  call.later = true;
}

void Serve(Call& call, const v1::RegisterSlab& registration) {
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
  call.Apply([&](Ledger& ledger) {
    ledger.Register(call.session(), LeaseId{registration.lease_id()},
                    static_cast<Registration>(registration.registration()), std::move(names));
  });
}

void Serve(Call& call, const v1::AbandonSlab& abandon) {
  call.Apply([&](Ledger& ledger) { ledger.Abandon(call.session(), LeaseId{abandon.lease_id()}); });
}

void Serve(Call& call, const v1::ReleaseSlabs& release) {
  call.Apply([&](Ledger& ledger) { ledger.Release(call.session(), FromProto(release.slabs())); });
}

void Serve(Call& call, const v1::ListHolds& list) {
  std::vector<const Lease*> leases;
  for (const auto& [id, lease] : call.account().leases) {
    if (Number(id) > list.after_lease_id()) leases.push_back(lease);
  }
  std::ranges::sort(leases, {}, &Lease::id);
  leases.resize(std::min(leases.size(), kMaxHoldsInPage));
  v1::Holds& holds = *call.answer.reply.mutable_holds();
  for (const Lease* lease : leases) {
    v1::Hold& hold = *holds.add_holds();
    hold.set_lease_id(Number(lease->id));
    hold.set_count(std::ranges::find(lease->holds, call.session(), &Hold::session)->count);
    hold.set_wants_fd(lease->naming != Naming::kNone && !lease->has_slab);
  }
}

void Serve(Call& call, const v1::Cancel& cancel) {
  if (call.caller.awaits_demand == cancel.request_id()) AnswerDemand(call.caller);
  const auto found = call.caller.waiting.find(cancel.request_id());
  if (found == call.caller.waiting.end()) return;
  call.Apply(
      [&, request = found->second](Ledger& ledger) { ledger.Cancel(call.session(), request); });
}

void Serve(Call& call, const v1::AnnounceExit& /*exit*/) {
  call.caller.registry.NoteExiting(call.session());
}

void Serve(Call& call, const v1::Goodbye& /*goodbye*/) {
  AnswerDemand(call.caller);
  call.caller.registry.Goodbye(call.session());
  call.caller.session.reset();
}

void Dispatch(Call& call, const v1::SessionRequest& request) {
  if (!call.caller.session && !request.has_hello()) {
    throw Failure(Code::kFailedPrecondition, "the first request must be hello");
  }
  using enum v1::SessionRequest::CallCase;
  // clang-format off
  switch (request.call_case()) {
    case kHello: return Serve(call, request.hello());
    case kHeartbeat: return Serve(call, request.heartbeat());
    case kOpenPool: return Serve(call, request.open_pool());
    case kLeaseSlab: return Serve(call, request.lease_slab());
    case kClaimRoom: return Serve(call, request.claim_room());
    case kResizeClaim: return Serve(call, request.resize_claim());
    case kParkChunk: return Serve(call, request.park_chunk());
    case kUnmapSlabs: return Serve(call, request.unmap_slabs());
    case kGetDemand: return Serve(call, request.get_demand());
    case kAwaitDemand: return Serve(call, request.await_demand());
    case kCreateBuffer: return Serve(call, request.create_buffer());
    case kJoinDraft: return Serve(call, request.join_draft());
    case kOpenBuffer: return Serve(call, request.open_buffer());
    case kPublishBuffer: return Serve(call, request.publish_buffer());
    case kUnlinkBuffer: return Serve(call, request.unlink_buffer());
    case kFetchDoor: return Serve(call, request.fetch_door());
    case kDepositSlab: return Serve(call, request.deposit_slab());
    case kRegisterSlab: return Serve(call, request.register_slab());
    case kAbandonSlab: return Serve(call, request.abandon_slab());
    case kReleaseSlabs: return Serve(call, request.release_slabs());
    case kListHolds: return Serve(call, request.list_holds());
    case kCancel: return Serve(call, request.cancel());
    case kAnnounceExit: return Serve(call, request.announce_exit());
    case kGoodbye: return Serve(call, request.goodbye());
    case CALL_NOT_SET: break;
  }
  // clang-format on
  throw Failure(Code::kUnsupported, "commpoold " COMMPOOL_VERSION " does not know this call");
}

}  // namespace

void SessionCalls::Handle(Packet& packet) {
  v1::SessionRequest request;
  // Even if it fails, this usually finds the id, which comes first.
  const bool parsed =
      request.ParseFromArray(packet.payload.data(), static_cast<int>(packet.payload.size()));
  Call call{caller_, packet.fd, request.id(), PlainReply(request.id())};
  try {
    if (caller_.session)
      call.Apply(
          [&](Ledger& ledger) { ledger.Heartbeat(call.session(), request.has_heartbeat()); });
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
    Dispatch(call, request);
  } catch (const Failure& failure) {
    return SendError(caller_, call.id, failure);
  }
  if (!call.later) caller_.send(std::move(call.answer));
}

void SessionCalls::TakeBack(LeaseId lease) {
  if (!caller_.session) return;
  const auto& sessions = caller_.engine.ledger().sessions();
  const auto session = sessions.find(*caller_.session);
  if (session == sessions.end() || !session->second.leases.contains(lease)) return;
  const SlabReturn slab{lease, /*unclean=*/true};
  caller_.engine.Apply([&](Ledger& ledger) { ledger.Release(session->first, {&slab, 1}); });
}

void SessionCalls::Disconnected() {
  caller_.awaits_demand.reset();
  if (caller_.session) caller_.registry.Disconnected(*caller_.session);
}

}  // namespace commpool::daemon
