#include "client/src/session/session.h"

#include <algorithm>

#include "client/src/session/calls.h"
#include "client/src/session/messages.h"
#include "common/paths.h"

namespace commpool::client {

using Attempt = Link::Attempt;

namespace {

// The daemon refuses such a request before it looks at the trade, as when it has restarted and this
// process can no longer open the GPU. Only a reconciliation then gives the traded slabs back.
bool EndsNoTrade(Code code) {
  return code == Code::kInvalidArgument || code == Code::kNotFound ||
         code == Code::kPermissionDenied;
}

}  // namespace

Session::Session(const std::filesystem::path& dir, Identity identity)
    : link_(std::make_shared<Link>(ClientSocketPath(dir), std::move(identity))),
      thread_(StartQuietThread("commpool-beat", [link = link_] { link->Run(); })) {}

Session::~Session() { link_->Close() ? thread_.join() : thread_.detach(); }

PoolInfo Session::OpenPool(const std::string& name, Seconds timeout) {
  PoolInfo pool;
  link_->Call(timeout, [&](const Attempt& attempt) {
    pool = calls::OpenPool(attempt.channel, name, attempt.wait);
    link_->Remember(name);
  });
  return pool;
}

Grant Session::Lease(const std::string& pool, const GroupLabel& group, const SlabOrder& order,
                     Seconds timeout) {
  std::vector<SlabReturn> traded;
  const std::uint64_t connection = link_->Forget(order.trade, traded);
  Grant grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    if (attempt.connection != connection) traded.clear();
    auto trade = ToProto(traded);
    Commpool__V1__GroupLabel label = Borrow(group);
    Commpool__V1__LeaseSlab lease = COMMPOOL__V1__LEASE_SLAB__INIT;
    lease.pool = Borrow(pool);
    lease.size_bytes = order.size;
    lease.group = &label;
    lease.origin = order.origin == Origin::kDaemon ? COMMPOOL__V1__SLAB_ORIGIN__SLAB_ORIGIN_DAEMON
                                                   : COMMPOOL__V1__SLAB_ORIGIN__SLAB_ORIGIN_CLIENT;
    lease.timeout_ms = Milliseconds(attempt.wait.timeout);
    trade.LendTo(lease.trade, lease.n_trade);
    if (order.claim) {
      lease.claim_id =
          static_cast<std::uint64_t>(link_->holds().Find(*order.claim).value_or(LeaseId{}));
    }
    COMMPOOL_REQUEST(LEASE_SLAB, lease_slab, lease);
    try {
      grant = Accept(attempt, attempt.channel.Call(request, attempt.wait), pool, group,
                     /*named=*/false);
    } catch (const Failure& failure) {
      if (!traded.empty() && EndsNoTrade(failure.code())) attempt.channel.Shut();
      throw;
    }
  });
  if (order.claim) NoteDrawn({this, *order.claim}, order.size);
  return grant;
}

// In these two, a lease that the daemon has lost is only counted, so it has nothing to be told.
void Session::Deposit(LeaseId lease, int fd) {
  link_->Call({}, [&](const Attempt& attempt) {
    try {
      if (const auto id = link_->holds().Find(lease)) calls::Deposit(attempt.channel, *id, fd);
    } catch (const Failure& failure) {
      if (!attempt.again || failure.code() != Code::kFailedPrecondition) throw;
    }
  });
}

void Session::AnnounceRegistration(LeaseId lease, Mode mode,
                                   std::span<const std::string> communicators) {
  std::vector<ProtobufCBinaryData> names(communicators.size());
  std::ranges::transform(communicators, names.begin(), BorrowBytes);
  link_->Call({}, [&](const Attempt& attempt) {
    const std::optional<LeaseId> id = link_->holds().Find(lease);
    if (!id) return;
    Commpool__V1__RegisterSlab announcement = COMMPOOL__V1__REGISTER_SLAB__INIT;
    announcement.lease_id = static_cast<std::uint64_t>(*id);
    announcement.registration = static_cast<Commpool__V1__Registration>(mode);
    announcement.n_communicators = names.size();
    announcement.communicators = names.data();
    COMMPOOL_REQUEST(REGISTER_SLAB, register_slab, announcement);
    attempt.channel.Call(request, attempt.wait);
  });
}

LeaseId Session::Claim(const std::string& pool, Bytes size, const GroupLabel& group,
                       ClaimTerms terms, Seconds timeout) {
  LeaseId hold{};
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__RoomSource source = Identify(terms.source);
    const LeaseId id =
        calls::ClaimRoom(attempt.channel, pool, size, group, terms, attempt.wait, &source);
    hold = link_->holds().Add(
        {.lease = id, .pool = pool, .size = size, .group = group, .use = terms.use});
  });
  NoteDrawn(terms.source, size);
  return hold;
}

Commpool__V1__RoomSource Session::Identify(RoomSource source) {
  Commpool__V1__RoomSource message = COMMPOOL__V1__ROOM_SOURCE__INIT;
  if (source.session == nullptr) return message;
  Link& link = *source.session->link_;
  message.lease_id = static_cast<std::uint64_t>(link.holds().Find(source.hold).value_or(LeaseId{}));
  message.session_token = link.token();
  return message;
}

void Session::NoteDrawn(RoomSource source, Bytes size) {
  if (source.session != nullptr) source.session->link_->holds().NoteDrawn(source.hold, size);
}

void Session::Grow(LeaseId claim, Bytes size, RoomSource source, Seconds timeout) {
  const Bytes before = SizeOf(claim);
  try {
    link_->Call(timeout, [&](const Attempt& attempt) {
      // If this connection ends, the next must put the daemon back to the size that is known here.
      link_->Resize(claim, before, /*leaving=*/false);
      const Holds::Hold hold = link_->holds().at(claim);
      if (hold.lease == LeaseId{}) {
        throw Failure(
            Code::kOutOfMemory, "cannot grow on ", hold.pool,
            ": the daemon restarted without its record, and has had no room since for the ",
            FormatBytes(before), " that are held already");
      }
      Commpool__V1__RoomSource from = Identify(source);
      Commpool__V1__ResizeClaim resize = COMMPOOL__V1__RESIZE_CLAIM__INIT;
      resize.lease_id = static_cast<std::uint64_t>(hold.lease);
      resize.size_bytes = size;
      resize.timeout_ms = Milliseconds(attempt.wait.timeout);
      resize.source = &from;
      COMMPOOL_REQUEST(RESIZE_CLAIM, resize_claim, resize);
      attempt.channel.Call(request, attempt.wait);
      link_->Resize(claim, size, /*leaving=*/false);
    });
  } catch (...) {
    if (before > 0) Shrink(claim, before, /*leaving=*/false);  // The room may have come too late.
    throw;
  }
  NoteDrawn(source, size - before);
}

void Session::Shrink(LeaseId claim, Bytes size, bool leaving) noexcept {
  link_->CallNow(link_->Resize(claim, size, leaving), [&](Channel& channel) {
    const LeaseId id = link_->holds().at(claim).lease;
    if (id != LeaseId{}) calls::SetClaimSize(channel, id, size, leaving);
  });
}

std::optional<Grant> Session::Park(const ParkOrder& order, Seconds timeout) {
  const RoomSource source = order.claim ? RoomSource{this, *order.claim} : RoomSource{};
  std::optional<Grant> grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__GroupLabel label = Borrow(order.label);
    Commpool__V1__ParkChunk park = COMMPOOL__V1__PARK_CHUNK__INIT;
    park.gpu = Borrow(order.gpu);
    park.size_bytes = order.size;
    park.label = &label;
    park.timeout_ms = Milliseconds(attempt.wait.timeout);
    park.claim_id = Identify(source).lease_id;
    park.only_idle = order.only_idle ? 1 : 0;
    COMMPOOL_REQUEST(PARK_CHUNK, park_chunk, park);
    Reply reply = attempt.channel.Call(request, attempt.wait);
    if (reply.message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT__NOT_SET) return;
    grant = Accept(attempt, std::move(reply), "host", order.label, /*named=*/false);
  });
  if (grant) NoteDrawn(source, order.size);
  return grant;
}

void Session::SayUnmapped(std::uint64_t connection, std::uint64_t slab) noexcept {
  link_->CallNow(connection, [&](Channel& channel) {
    Commpool__V1__UnmapSlabs unmap = COMMPOOL__V1__UNMAP_SLABS__INIT;
    unmap.n_slab_ids = 1;
    unmap.slab_ids = &slab;
    COMMPOOL_REQUEST(UNMAP_SLABS, unmap_slabs, unmap);
    channel.Tell(request);
  });
}

Demand Session::GetDemand(const std::string& pool, Bytes leaving) noexcept {
  Demand demand;
  link_->CallNow(link_->connection(), [&](Channel& channel) {
    Commpool__V1__GetDemand get = COMMPOOL__V1__GET_DEMAND__INIT;
    get.pool = Borrow(pool);
    get.leaving_bytes = leaving;
    COMMPOOL_REQUEST(GET_DEMAND, get_demand, get);
    const std::optional<Reply> reply = channel.Tell(request);
    if (!reply || reply->message->result_case != COMMPOOL__V1__SESSION_REPLY__RESULT_DEMAND) return;
    demand = {reply->message->demand->wanted != 0, reply->message->demand->returning_bytes};
  });
  return demand;
}

Grant Session::Create(const std::string& pool, const std::string& name, Bytes size,
                      std::optional<Seconds> ttl, Seconds timeout,
                      std::optional<std::int64_t> version) {
  Grant grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__CreateBuffer create = COMMPOOL__V1__CREATE_BUFFER__INIT;
    create.pool = Borrow(pool);
    create.name = BorrowBytes(name);
    create.size_bytes = size;
    create.timeout_ms = Milliseconds(attempt.wait.timeout);
    create.ttl_ms = Milliseconds(ttl.value_or(Seconds::zero()));
    create.handoff = ttl ? 0 : 1;
    Commpool__V1__Version number = COMMPOOL__V1__VERSION__INIT;
    if (version) {
      number.number = *version;
      create.version = &number;
    }
    COMMPOOL_REQUEST(CREATE_BUFFER, create_buffer, create);
    grant = Accept(attempt, attempt.channel.Call(request, attempt.wait), pool, {}, /*named=*/true);
  });
  return grant;
}

Grant Session::Join(const std::string& pool, const std::string& name, LeaseId draft,
                    Seconds timeout) {
  Grant grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__JoinDraft join = COMMPOOL__V1__JOIN_DRAFT__INIT;
    join.pool = Borrow(pool);
    join.name = BorrowBytes(name);
    join.lease_id = static_cast<std::uint64_t>(draft);
    COMMPOOL_REQUEST(JOIN_DRAFT, join_draft, join);
    grant = Accept(attempt, attempt.channel.Call(request, attempt.wait), pool, {}, /*named=*/true);
  });
  return grant;
}

void Session::Publish(LeaseId lease, int door, bool writable, Seconds timeout) {
  link_->Call(timeout, [&](const Attempt& attempt) {
    const std::optional<LeaseId> id = link_->holds().Find(lease);
    if (!id) {
      throw Failure(Code::kUnavailable,
                    "cannot publish the buffer: the daemon restarted without its record, and no "
                    "longer knows the name. Create it again.");
    }
    Commpool__V1__PublishBuffer publish = COMMPOOL__V1__PUBLISH_BUFFER__INIT;
    publish.lease_id = static_cast<std::uint64_t>(*id);
    publish.writable = writable ? 1 : 0;
    COMMPOOL_REQUEST(PUBLISH_BUFFER, publish_buffer, publish);
    attempt.channel.Call(request, attempt.wait, door);
  });
}

Grant Session::Open(const std::string& pool, const std::string& name, OpenMode mode,
                    Seconds timeout, std::optional<std::int64_t> newer_than) {
  Grant grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__OpenBuffer open = COMMPOOL__V1__OPEN_BUFFER__INIT;
    open.pool = Borrow(pool);
    open.name = BorrowBytes(name);
    open.mode = static_cast<Commpool__V1__OpenMode>(mode);
    open.timeout_ms = Milliseconds(attempt.wait.timeout);
    Commpool__V1__Version too_old = COMMPOOL__V1__VERSION__INIT;
    too_old.number = newer_than.value_or(0);
    if (newer_than) open.newer_than = &too_old;
    COMMPOOL_REQUEST(OPEN_BUFFER, open_buffer, open);
    grant = Accept(attempt, attempt.channel.Call(request, attempt.wait), pool, {}, /*named=*/true);
  });
  return grant;
}

PrivateFd Session::FetchDoor(LeaseId lease, Seconds timeout) {
  PrivateFd door;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__FetchDoor fetch = COMMPOOL__V1__FETCH_DOOR__INIT;
    fetch.lease_id = static_cast<std::uint64_t>(link_->holds().Find(lease).value_or(LeaseId{}));
    COMMPOOL_REQUEST(FETCH_DOOR, fetch_door, fetch);
    try {
      door = attempt.channel.Call(request, attempt.wait).fd;
      if (!door) throw NoFdToSpare();
    } catch (const Failure& failure) {
      if (failure.code() != Code::kNotFound) throw;
    }
  });
  return door;
}

namespace {

Commpool__V1__UnlinkBuffer UnlinkOf(const std::string& pool, const std::string& name,
                                    LeaseId only) {
  Commpool__V1__UnlinkBuffer unlink = COMMPOOL__V1__UNLINK_BUFFER__INIT;
  unlink.pool = Borrow(pool);
  unlink.name = BorrowBytes(name);
  unlink.lease_id = static_cast<std::uint64_t>(only);
  return unlink;
}

}  // namespace

void Session::Unlink(const std::string& pool, const std::string& name) {
  link_->Call({}, [&](const Attempt& attempt) {
    Commpool__V1__UnlinkBuffer unlink = UnlinkOf(pool, name, {});
    COMMPOOL_REQUEST(UNLINK_BUFFER, unlink_buffer, unlink);
    try {
      attempt.channel.Call(request, attempt.wait);
    } catch (const Failure& failure) {
      if (!attempt.again || failure.code() != Code::kNotFound) throw;
    }
  });
}

void Session::TryUnlink(const std::string& pool, const std::string& name, LeaseId lease) noexcept {
  link_->CallNow(link_->connection(), [&](Channel& channel) {
    const std::optional<LeaseId> id = link_->holds().Find(lease);
    if (!id) return;
    Commpool__V1__UnlinkBuffer unlink = UnlinkOf(pool, name, *id);
    COMMPOOL_REQUEST(UNLINK_BUFFER, unlink_buffer, unlink);
    channel.Tell(request);
  });
}

void Session::Abandon(LeaseId lease) noexcept {
  link_->CallNow(link_->connection(), [&](Channel& channel) {
    Commpool__V1__AbandonSlab abandon = COMMPOOL__V1__ABANDON_SLAB__INIT;
    abandon.lease_id = static_cast<std::uint64_t>(link_->holds().Find(lease).value_or(LeaseId{}));
    COMMPOOL_REQUEST(ABANDON_SLAB, abandon_slab, abandon);
    channel.Tell(request);  // A daemon that refuses has lost the lease.
  });
}

void Session::Release(std::span<const SlabReturn> slabs) noexcept {
  std::vector<SlabReturn> returns;
  link_->CallNow(link_->Forget(slabs, returns),
                 [&](Channel& channel) { calls::Release(channel, returns); });
}

void Session::AwaitDaemon(Seconds timeout) {
  link_->Call(timeout, [](const Attempt& attempt) {
    if (attempt.channel.IsShut()) throw ConnectionLost(Code::kUnavailable, "commpoold is gone");
  });
}

Grant Session::Accept(const Attempt& attempt, Reply reply, const std::string& pool,
                      const GroupLabel& group, bool named) {
  const auto& granted = COMMPOOL_RESULT(GRANT, grant, reply);
  const auto fd = reply.fd ? std::make_shared<const PrivateFd>(std::move(reply.fd)) : nullptr;
  const LeaseId hold = link_->holds().Add(
      {LeaseId{granted.lease_id}, pool, granted.size_bytes, group, named ? fd : nullptr});
  return {
      .lease = hold,
      .fd = fd,
      .size = granted.size_bytes,
      .length = granted.length_bytes,
      .read_only = granted.read_only != 0,
      .slab = granted.slab_id,
      .connection = attempt.connection,
      .version = granted.version != nullptr ? std::optional(granted.version->number) : std::nullopt,
      .warning = granted.warning};
}

}  // namespace commpool::client
