#include "client/src/session.h"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::client {
namespace {

// How long the daemon may take over a call, on top of any wait for room. Freeing 100 GiB of host
// pages takes it about 20 s.
constexpr Seconds kAnswerLimit{60};
constexpr Seconds kGreetingLimit{10};
constexpr Seconds kGoodbyeLimit{2};

// protobuf-c's messages only borrow their fields, and packing does not write to them.
char* Borrow(const std::string& text) { return const_cast<char*>(text.c_str()); }

ProtobufCBinaryData BorrowBytes(const std::string& text) {
  return {text.size(), reinterpret_cast<std::uint8_t*>(Borrow(text))};
}

// A repeated SlabReturn field.
struct Returns {
  explicit Returns(std::span<const SlabReturn> slabs) : messages(slabs.size()) {
    for (std::size_t i = 0; i < slabs.size(); ++i) {
      commpool__v1__slab_return__init(&messages[i]);
      messages[i].lease_id = static_cast<std::uint64_t>(slabs[i].lease);
      messages[i].unclean = slabs[i].unclean ? 1 : 0;
      pointers.push_back(&messages[i]);
    }
  }

  std::vector<Commpool__V1__SlabReturn> messages;
  std::vector<Commpool__V1__SlabReturn*> pointers;
};

void Expect(const Reply& reply, Commpool__V1__SessionReply__ResultCase result) {
  if (reply.message->result_case != result) {
    throw Failure(Code::kUnavailable, "commpoold answered with the wrong kind of reply");
  }
}

}  // namespace

// Declares `request`, with `body` as its call.
#define COMMPOOL_REQUEST(CASE, field, body)                       \
  Request request = COMMPOOL__V1__SESSION_REQUEST__INIT;          \
  request.call_case = COMMPOOL__V1__SESSION_REQUEST__CALL_##CASE; \
  request.field = &(body)

Session::Session(const std::filesystem::path& dir) : channel_(ClientSocketPath(dir)) {
  Greet();
  // The thread starts with every signal blocked, so that they go to the application's threads.
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  heartbeat_ = std::thread(&Session::KeepAlive, this);
}

Session::~Session() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_one();
  try {
    Commpool__V1__Goodbye goodbye = COMMPOOL__V1__GOODBYE__INIT;
    COMMPOOL_REQUEST(GOODBYE, goodbye, goodbye);
    channel_.Call(request, kGoodbyeLimit);
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a daemon that is gone needs none.
  }
  channel_.Shut();
  heartbeat_.join();
}

void Session::Greet() {
  Commpool__V1__Hello hello = COMMPOOL__V1__HELLO__INIT;
  hello.protocol_version = kProtocolVersion;
  COMMPOOL_REQUEST(HELLO, hello, hello);
  const Reply reply = channel_.Call(request, kGreetingLimit);
  Expect(reply, COMMPOOL__V1__SESSION_REPLY__RESULT_WELCOME);
  const Commpool__V1__Welcome& welcome = *reply.message->welcome;
  if (welcome.protocol_version < kProtocolVersion) {
    throw Failure(Code::kUnavailable, "commpoold ", welcome.daemon_version, " at ", channel_.path(),
                  " is older than this library: it speaks session protocol version ",
                  welcome.protocol_version, ", and libcommpool " COMMPOOL_VERSION " needs ",
                  kProtocolVersion, ". Upgrade the daemon.");
  }
  daemon_id_ = welcome.daemon_id;
  // Three beats can be late before a lease expires, and a revocation is heard within a second.
  beat_interval_ =
      Seconds(std::clamp(static_cast<double>(welcome.lease_ttl_ms) / 4000, 0.005, 1.0));
}

void Session::KeepAlive() {
  ::pthread_setname_np(::pthread_self(), "commpool-beat");
  std::unique_lock lock(mutex_);
  while (!stop_requested_.wait_for(lock, beat_interval_, [this] { return stopping_; })) {
    lock.unlock();
    try {
      Beat();
    } catch (const std::exception&) {
      if (channel_.IsShut()) return;  // Steady steps do not need the daemon, so training goes on.
    }
    lock.lock();
  }
}

void Session::Beat() {
  Commpool__V1__Heartbeat heartbeat = COMMPOOL__V1__HEARTBEAT__INIT;
  COMMPOOL_REQUEST(HEARTBEAT, heartbeat, heartbeat);
  const Reply reply = channel_.Call(request, kAnswerLimit);
  Expect(reply, COMMPOOL__V1__SESSION_REPLY__RESULT_NEWS);
  const Commpool__V1__News& news = *reply.message->news;
  std::vector<std::uint64_t> revoked(news.revoked_lease_ids,
                                     news.revoked_lease_ids + news.n_revoked_lease_ids);
  std::ranges::sort(revoked);
  const std::lock_guard lock(mutex_);
  if (revoked == revoked_) return;
  revoked_ = std::move(revoked);
  ++revocations_;
}

bool Session::IsRevoked(LeaseId lease) {
  const std::lock_guard lock(mutex_);
  return std::ranges::binary_search(revoked_, static_cast<std::uint64_t>(lease));
}

PoolInfo Session::OpenPool(const std::string& name) {
  Commpool__V1__OpenPool open = COMMPOOL__V1__OPEN_POOL__INIT;
  open.pool = Borrow(name);
  COMMPOOL_REQUEST(OPEN_POOL, open_pool, open);
  const Reply reply = channel_.Call(request, kAnswerLimit);
  Expect(reply, COMMPOOL__V1__SESSION_REPLY__RESULT_POOL);
  const Commpool__V1__PoolAccess& access = *reply.message->pool;
  if (*access.device_node != '\0') {
    const PrivateFd node([&] {
      return Fd(CheckErrno(::open(access.device_node, O_RDWR | O_CLOEXEC | O_NOCTTY),
                           "cannot lease on ", name, " without opening ", access.device_node));
    });
    channel_.Call(request, kAnswerLimit, node.get());
  }
  return {name, access.granularity_bytes, access.limit_bytes};
}

Grant Session::Lease(const std::string& pool, Bytes size, const GroupLabel& group, Origin origin,
                     std::span<const SlabReturn> trade, Seconds timeout) {
  Commpool__V1__GroupLabel label = COMMPOOL__V1__GROUP_LABEL__INIT;
  label.id = group.id;
  label.name = BorrowBytes(group.name);
  label.job = BorrowBytes(group.job);
  label.rank = group.rank;
  label.size = group.size;
  Returns returns(trade);
  Commpool__V1__LeaseSlab lease = COMMPOOL__V1__LEASE_SLAB__INIT;
  lease.pool = Borrow(pool);
  lease.size_bytes = size;
  lease.group = &label;
  lease.origin = origin == Origin::kDaemon ? COMMPOOL__V1__SLAB_ORIGIN__SLAB_ORIGIN_DAEMON
                                           : COMMPOOL__V1__SLAB_ORIGIN__SLAB_ORIGIN_CLIENT;
  lease.timeout_ms = static_cast<std::uint64_t>(std::ceil(timeout.count() * 1000));
  lease.n_trade = trade.size();
  lease.trade = returns.pointers.data();
  COMMPOOL_REQUEST(LEASE_SLAB, lease_slab, lease);
  Reply reply = channel_.Call(request, timeout + kAnswerLimit);
  Expect(reply, COMMPOOL__V1__SESSION_REPLY__RESULT_GRANT);
  return {LeaseId{reply.message->grant->lease_id}, std::move(reply.fd)};
}

void Session::Deposit(LeaseId lease, int fd) {
  Commpool__V1__DepositSlab deposit = COMMPOOL__V1__DEPOSIT_SLAB__INIT;
  deposit.lease_id = static_cast<std::uint64_t>(lease);
  COMMPOOL_REQUEST(DEPOSIT_SLAB, deposit_slab, deposit);
  channel_.Call(request, kAnswerLimit, fd);
}

void Session::AnnounceRegistration(LeaseId lease, Mode mode,
                                   std::span<const std::string> communicators) {
  std::vector<ProtobufCBinaryData> names(communicators.size());
  std::ranges::transform(communicators, names.begin(), BorrowBytes);
  Commpool__V1__RegisterSlab announcement = COMMPOOL__V1__REGISTER_SLAB__INIT;
  announcement.lease_id = static_cast<std::uint64_t>(lease);
  announcement.registration = static_cast<Commpool__V1__Registration>(mode);
  announcement.n_communicators = names.size();
  announcement.communicators = names.data();
  COMMPOOL_REQUEST(REGISTER_SLAB, register_slab, announcement);
  channel_.Call(request, kAnswerLimit);
}

void Session::Release(std::span<const SlabReturn> slabs) {
  Returns returns(slabs);
  Commpool__V1__ReleaseSlabs release = COMMPOOL__V1__RELEASE_SLABS__INIT;
  release.n_slabs = slabs.size();
  release.slabs = returns.pointers.data();
  COMMPOOL_REQUEST(RELEASE_SLABS, release_slabs, release);
  channel_.Call(request, kAnswerLimit);
}

}  // namespace commpool::client
