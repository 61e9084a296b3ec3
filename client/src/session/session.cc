#include "client/src/session/session.h"

#include <algorithm>

#include "client/src/session/calls.h"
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

Commpool__V1__UnlinkBuffer UnlinkOf(const std::string& pool, const std::string& name) {
  return COMMPOOL_MESSAGE(UnlinkBuffer, unlink_buffer, .pool = Borrow(pool),
                          .name = BorrowBytes(name));
}

Demand FromProto(const Commpool__V1__Demand& demand) {
  return {demand.wanted != 0, demand.returning_bytes, demand.asked_bytes, demand.pool};
}

}  // namespace

Session::Session(const std::filesystem::path& dir, Identity identity)
    : link_(std::make_shared<Link>(ClientSocketPath(dir), std::move(identity))),
      thread_(StartQuietThread("commpool-beat", [link = link_] { link->Run(); })) {}

Session::~Session() { link_->Close() ? thread_.join() : thread_.detach(); }

PoolInfo Session::OpenPool(const std::string& name, Seconds timeout) {
  return link_->Call(timeout, [&](const Attempt& attempt) {
    PoolInfo pool = calls::OpenPool(attempt.channel, name, attempt.wait);
    link_->Remember(name);
    return pool;
  });
}

Grant Session::Lease(const std::string& pool, const GroupLabel& group, const SlabOrder& order,
                     Seconds timeout) {
  std::vector<SlabReturn> traded;
  const std::uint64_t connection = Forget(order.trade, traded);
  Commpool__V1__GroupLabel label = Borrow(group);
  auto lease = COMMPOOL_MESSAGE(
      LeaseSlab, lease_slab, .pool = Borrow(pool), .size_bytes = order.size, .group = &label,
      .origin = order.origin == Origin::kDaemon ? COMMPOOL__V1__SLAB_ORIGIN__SLAB_ORIGIN_DAEMON
                                                : COMMPOOL__V1__SLAB_ORIGIN__SLAB_ORIGIN_CLIENT);
  Grant grant = link_->Call(timeout, [&](const Attempt& attempt) {
    if (attempt.connection != connection) traded.clear();
    auto trade = ToProto(traded);
    trade.LendTo(lease.trade, lease.n_trade);
    lease.claim_id = Identify(order.claim).lease_id;
    try {
      return Accept(attempt, attempt.Ask(lease), pool, group, /*named=*/false);
    } catch (const Failure& failure) {
      if (!traded.empty() && EndsNoTrade(failure.code())) attempt.channel.Shut();
      throw;
    }
  });
  NoteDrawn(order.claim, order.size);
  return grant;
}

// In these two, a lease that the daemon has lost is only counted, so it has nothing to be told.
void Session::Deposit(const Hold& slab, int fd) {
  link_->Call({}, [&](const Attempt& attempt) {
    try {
      if (const std::uint64_t id = slab.lease_id())
        calls::Deposit(attempt.channel, LeaseId{id}, fd);
    } catch (const Failure& failure) {
      if (!attempt.again || failure.code() != Code::kFailedPrecondition) throw;
    }
  });
}

void Session::AnnounceRegistration(const Hold& slab, Mode mode,
                                   std::span<const std::string> communicators) {
  std::vector<ProtobufCBinaryData> names(communicators.size());
  std::ranges::transform(communicators, names.begin(), BorrowBytes);
  auto announcement = COMMPOOL_MESSAGE(
      RegisterSlab, register_slab, .registration = static_cast<Commpool__V1__Registration>(mode),
      .n_communicators = names.size(), .communicators = names.data());
  link_->Call({}, [&](const Attempt& attempt) {
    announcement.lease_id = slab.lease_id();
    if (announcement.lease_id != 0) attempt.Ask(announcement);
  });
}

Hold Session::Claim(const std::string& pool, Bytes size, const GroupLabel& group,
                    const ClaimTerms& terms, Seconds timeout) {
  if (size == 0 && terms.gang.size == 1) return {};
  const HoldId hold = link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__RoomSource source = Identify(terms.source);
    const auto [id, granted] =
        calls::ClaimRoom(attempt.channel, pool, size, group, terms, attempt.wait, &source);
    if (id == LeaseId{}) return HoldId{};
    const Bytes held = terms.use == ClaimUse::kPromise ? granted : size;
    return holds().Add({.lease = id, .pool = pool, .size = held, .group = group, .use = terms.use});
  });
  NoteDrawn(terms.source, size);
  return {shared_from_this(), hold};
}

Commpool__V1__RoomSource Session::Identify(const Hold* source) {
  Commpool__V1__RoomSource message = COMMPOOL__V1__ROOM_SOURCE__INIT;
  if (source == nullptr || !*source) return message;
  message.lease_id = source->lease_id();
  message.session_token = source->session().link_->token();
  return message;
}

void Session::NoteDrawn(const Hold* source, Bytes size) {
  if (source != nullptr && *source) source->session().holds().NoteDrawn(source->id(), size);
}

void Session::Grow(const Hold& claim, Bytes size, const ClaimTerms& terms, Seconds timeout) {
  const Bytes before = claim.size();
  try {
    link_->Call(timeout, [&](const Attempt& attempt) {
      // If this connection ends, the next must put the daemon back to the size that is known here.
      link_->Resize(claim.id(), before, {});
      const HoldTable::Entry entry = holds().at(claim.id());
      if (entry.lease == LeaseId{}) {
        throw Failure(
            Code::kOutOfMemory, "cannot grow on ", entry.pool,
            ": the daemon restarted without its record, and has had no room since for the ",
            FormatBytes(before), " that are held already");
      }
      Commpool__V1__RoomSource source = Identify(terms.source);
      auto resize = COMMPOOL_MESSAGE(
          ResizeClaim, resize_claim, .lease_id = static_cast<std::uint64_t>(entry.lease),
          .size_bytes = size, .timeout_ms = terms.at_once ? 0 : Milliseconds(attempt.wait.timeout),
          .source = &source);
      attempt.channel.Call(resize.base, attempt.wait);
      link_->Resize(claim.id(), size, {});
    });
  } catch (...) {
    if (before > 0) Shrink(claim, before, {});  // The room may have come too late.
    throw;
  }
  NoteDrawn(terms.source, size - before);
}

void Session::Shrink(const Hold& claim, Bytes size, ClaimState state) noexcept {
  link_->CallNow(link_->Resize(claim.id(), size, state), [&](Channel& channel) {
    const LeaseId id = holds().at(claim.id()).lease;
    if (id != LeaseId{}) calls::SetClaimSize(channel, id, size, state);
  });
}

Grant Session::Park(const ParkOrder& order, Seconds timeout) {
  Commpool__V1__GroupLabel label = Borrow(order.label);
  auto park =
      COMMPOOL_MESSAGE(ParkChunk, park_chunk, .gpu = Borrow(order.gpu), .size_bytes = order.size,
                       .label = &label, .idle_wait_ms = Milliseconds(order.idle_wait));
  Grant grant = link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__RoomSource source = Identify(order.promise);
    park.source = &source;
    return Accept(attempt, attempt.Ask(park), "host", order.label, /*named=*/false);
  });
  NoteDrawn(order.promise, order.size);
  return grant;
}

void Session::SayUnmapped(std::uint64_t connection, std::uint64_t slab) noexcept {
  auto unmap = COMMPOOL_MESSAGE(UnmapSlabs, unmap_slabs, .n_slab_ids = 1, .slab_ids = &slab);
  link_->CallNow(connection, [&](Channel& channel) { channel.Tell(unmap.base); });
}

Demand Session::GetDemand(const std::string& pool, Bytes leaving) noexcept {
  auto get =
      COMMPOOL_MESSAGE(GetDemand, get_demand, .pool = Borrow(pool), .leaving_bytes = leaving);
  std::optional<Reply> reply;
  link_->CallNow(connection(), [&](Channel& channel) { reply = channel.Tell(get.base); });
  if (!reply || reply->message->result_case != COMMPOOL__V1__SESSION_REPLY__RESULT_DEMAND)
    return {};
  return FromProto(*reply->message->demand);
}

Demand Session::AwaitDemand() {
  auto await = COMMPOOL_MESSAGE(AwaitDemand, await_demand);
  return link_->Call(std::chrono::days(365), [&](const Attempt& attempt) {
    const Reply reply = attempt.Ask(await);
    return FromProto(COMMPOOL_RESULT(DEMAND, demand, reply));
  });
}

Grant Session::AskForName(auto& message, Seconds timeout) {
  return link_->Call(timeout, [&](const Attempt& attempt) {
    return Accept(attempt, attempt.Ask(message), message.pool, {}, /*named=*/true);
  });
}

Grant Session::Create(const std::string& pool, const std::string& name, Bytes size,
                      std::optional<Seconds> ttl, Seconds timeout,
                      std::optional<std::int64_t> version) {
  auto number = COMMPOOL_MESSAGE(Version, version, .number = version.value_or(0));
  auto create =
      COMMPOOL_MESSAGE(CreateBuffer, create_buffer, .pool = Borrow(pool), .name = BorrowBytes(name),
                       .size_bytes = size, .ttl_ms = Milliseconds(ttl.value_or(Seconds::zero())),
                       .handoff = ttl ? 0 : 1);
  if (version) create.version = &number;
  return AskForName(create, timeout);
}

Grant Session::Join(const std::string& pool, const std::string& name, LeaseId draft,
                    Seconds timeout) {
  auto join =
      COMMPOOL_MESSAGE(JoinDraft, join_draft, .pool = Borrow(pool), .name = BorrowBytes(name),
                       .lease_id = static_cast<std::uint64_t>(draft));
  return AskForName(join, timeout);
}

void Session::Publish(const Hold& slab, int door, bool writable, Seconds timeout) {
  auto publish = COMMPOOL_MESSAGE(PublishBuffer, publish_buffer, .writable = writable ? 1 : 0);
  link_->Call(timeout, [&](const Attempt& attempt) {
    publish.lease_id = slab.lease_id();
    if (publish.lease_id == 0) {
      throw Failure(Code::kUnavailable,
                    "cannot publish the buffer: the daemon restarted without its record, and no "
                    "longer knows the name. Create it again.");
    }
    attempt.Ask(publish, door);
  });
}

Grant Session::Open(const std::string& pool, const std::string& name, OpenMode mode,
                    Seconds timeout, const FetchTerms& terms) {
  auto too_old = COMMPOOL_MESSAGE(Version, version, .number = terms.newer_than.value_or(0));
  auto open =
      COMMPOOL_MESSAGE(OpenBuffer, open_buffer, .pool = Borrow(pool), .name = BorrowBytes(name),
                       .mode = static_cast<Commpool__V1__OpenMode>(mode));
  if (terms.newer_than) open.newer_than = &too_old;
  open.after_stamp = terms.after;
  open.keeps_mapping = terms.keeps_mapping ? 1 : 0;
  return AskForName(open, timeout);
}

PrivateFd Session::FetchDoor(const Hold& slab, Seconds timeout) {
  Commpool__V1__FetchDoor fetch = COMMPOOL__V1__FETCH_DOOR__INIT;
  return link_->Call(timeout, [&](const Attempt& attempt) {
    fetch.lease_id = slab.lease_id();
    try {
      PrivateFd door = attempt.Ask(fetch).fd;
      if (!door) throw NoFdToSpare();
      return door;
    } catch (const Failure& failure) {
      if (failure.code() != Code::kNotFound) throw;
      return PrivateFd();
    }
  });
}

void Session::Unlink(const std::string& pool, const std::string& name) {
  Commpool__V1__UnlinkBuffer unlink = UnlinkOf(pool, name);
  link_->Call({}, [&](const Attempt& attempt) {
    try {
      attempt.Ask(unlink);
    } catch (const Failure& failure) {
      if (!attempt.again || failure.code() != Code::kNotFound) throw;
    }
  });
}

void Session::TellOf(const Hold& hold, auto& message) noexcept {
  link_->CallNow(connection(), [&](Channel& channel) {
    message.lease_id = hold.lease_id();
    if (message.lease_id != 0) channel.Tell(message.base);
  });
}

void Session::TryUnlink(const std::string& pool, const std::string& name,
                        const Hold& slab) noexcept {
  Commpool__V1__UnlinkBuffer unlink = UnlinkOf(pool, name);
  TellOf(slab, unlink);
}

void Session::Abandon(const Hold& slab) noexcept {
  Commpool__V1__AbandonSlab abandon = COMMPOOL__V1__ABANDON_SLAB__INIT;
  TellOf(slab, abandon);
}

void Session::Release(std::span<Hold> holds) noexcept {
  if (!fork_guard_.IsHere()) return;
  std::vector<SlabReturn> returns;
  link_->CallNow(Forget(holds, returns),
                 [&](Channel& channel) { calls::Release(channel, returns); });
}

std::uint64_t Session::Forget(std::span<Hold> holds, std::vector<SlabReturn>& to_send) {
  std::vector<HoldId> ids;
  for (Hold& hold : holds) {
    if (hold) ids.push_back(std::exchange(hold.id_, {}));
  }
  return link_->Forget(ids, to_send);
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
  const HoldId hold = holds().Add(
      {LeaseId{granted.lease_id}, pool, granted.size_bytes, group, named ? fd : nullptr});
  return {
      .hold = {shared_from_this(), hold},
      .fd = fd,
      .size = granted.size_bytes,
      .length = granted.length_bytes,
      .read_only = granted.read_only != 0,
      .slab = granted.slab_id,
      .connection = attempt.connection,
      .version = granted.version != nullptr ? std::optional(granted.version->number) : std::nullopt,
      .warning = granted.warning,
      .stamp = granted.stamp};
}

}  // namespace commpool::client
