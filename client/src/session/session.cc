#include "client/src/session/session.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>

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

Session::Session(const std::filesystem::path& dir)
    : link_(std::make_shared<Link>(ClientSocketPath(dir))) {
  // The thread starts with every signal blocked, so that they go to the application's threads.
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  thread_ = std::thread([link = link_] {
    ::pthread_setname_np(::pthread_self(), "commpool-beat");
    link->Run();
  });
}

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
      grant = Accept(attempt.channel.Call(request, attempt.wait), pool, group, /*named=*/false);
    } catch (const Failure& failure) {
      if (!traded.empty() && EndsNoTrade(failure.code())) attempt.channel.Shut();
      throw;
    }
  });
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
    const LeaseId id = calls::ClaimRoom(attempt.channel, pool, size, group, terms, attempt.wait);
    hold = link_->holds().Add({id, pool, size, group});
  });
  return hold;
}

Grant Session::Create(const std::string& pool, const std::string& name, Bytes size,
                      std::optional<Seconds> ttl, Seconds timeout) {
  Grant grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__CreateBuffer create = COMMPOOL__V1__CREATE_BUFFER__INIT;
    create.pool = Borrow(pool);
    create.name = BorrowBytes(name);
    create.size_bytes = size;
    create.timeout_ms = Milliseconds(attempt.wait.timeout);
    create.ttl_ms = Milliseconds(ttl.value_or(Seconds::zero()));
    create.handoff = ttl ? 0 : 1;
    COMMPOOL_REQUEST(CREATE_BUFFER, create_buffer, create);
    grant = Accept(attempt.channel.Call(request, attempt.wait), pool, {}, /*named=*/true);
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
                    Seconds timeout) {
  Grant grant;
  link_->Call(timeout, [&](const Attempt& attempt) {
    Commpool__V1__OpenBuffer open = COMMPOOL__V1__OPEN_BUFFER__INIT;
    open.pool = Borrow(pool);
    open.name = BorrowBytes(name);
    open.mode = static_cast<Commpool__V1__OpenMode>(mode);
    open.timeout_ms = Milliseconds(attempt.wait.timeout);
    COMMPOOL_REQUEST(OPEN_BUFFER, open_buffer, open);
    grant = Accept(attempt.channel.Call(request, attempt.wait), pool, {}, /*named=*/true);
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
    channel.Tell(request);  // A daemon that refuses is too old, or has lost the lease.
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

Grant Session::Accept(Reply reply, const std::string& pool, const GroupLabel& group, bool named) {
  const auto& granted = COMMPOOL_RESULT(GRANT, grant, reply);
  const auto fd = reply.fd ? std::make_shared<const PrivateFd>(std::move(reply.fd)) : nullptr;
  const LeaseId hold = link_->holds().Add(
      {LeaseId{granted.lease_id}, pool, granted.size_bytes, group, named ? fd : nullptr});
  return {hold, fd, granted.size_bytes, granted.length_bytes, granted.read_only != 0};
}

}  // namespace commpool::client
