#include "client/src/session/link.h"

#include <algorithm>

#include "client/src/session/calls.h"
#include "client/src/session/heartbeat.h"
#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::client {
namespace {

constexpr Seconds kGreetingLimit{10};
constexpr Seconds kShortestPause{0.005};
constexpr Seconds kLongestPause{0.1};
// A daemon that was downgraded may yet be upgraded again, but logs each session that it is offered.
constexpr Seconds kPauseAfterRefusal{1};
// A call that this many connections have ended under is more likely their cause than their victim.
constexpr int kMaxAttempts = 16;

Seconds FromMilliseconds(std::uint64_t count) { return Seconds(static_cast<double>(count) / 1000); }

}  // namespace

Link::Link(std::filesystem::path socket, Identity identity)
    : socket_(std::move(socket)),
      identity_(std::move(identity)),
      exec_lock_(ExecLocksPath(socket_)),
      channel_(std::make_shared<Channel>(socket_)),
      ready_(true) {
  if (const std::optional<Failure> refusal = Greet(*channel_)) throw Failure(*refusal);
}

void Link::Run() {
  for (;;) {
    Seconds interval{};
    std::shared_ptr<Channel> channel;
    {
      const MutexLock lock(mutex_);
      // Three beats can be late before a lease expires, and a revocation is heard within a second.
      interval = std::clamp(lease_ttl_ / 4, Seconds(0.005), Seconds(1));
      channel = channel_;
    }
    if (channel->AwaitShut(interval)) {
      channel.reset();
      if (!Reconnect()) return;
      continue;
    }
    Quietly([&] { Beat(*channel, /*brief=*/false); });  // The next may get through.
  }
}

bool Link::Close() {
  bool heard = false;
  CallNow(connection(), [&](Channel& channel) {
    {
      const MutexLock lock(mutex_);
      closed_ = true;  // Now, since the daemon hangs up after a goodbye.
    }
    heard = SayGoodbye(channel);
    const MutexLock lock(mutex_);
    owes_goodbye_ = !heard && asked_;
    channel.Shut();
  });
  const MutexLock lock(mutex_);
  if (!std::exchange(closed_, true)) {
    owes_goodbye_ = asked_;
    if (channel_) channel_->Shut();
  }
  changed_.NotifyAll();
  return !owes_goodbye_;
}

void Link::Try(Seconds timeout, const std::function<void(const Attempt&)>& attempt) {
  const bool waits = timeout > Seconds::zero();
  const Deadline deadline(timeout);
  const MutexLock lock(mutex_);
  for (int count = 1;; ++count) {
    if (!ready_ || count > 1) AwaitConnection(waits ? deadline.left() : lease_ttl_);
    const std::uint64_t connection = connection_;
    asked_ = true;
    try {
      return Use([&](Channel& channel) {
        attempt({channel, connection, Wait::For(deadline.left()), count > 1});
      });
    } catch (const ConnectionLost&) {
      if (count == kMaxAttempts) throw;
    }
  }
}

void Link::CallNow(std::uint64_t connection,
                   const std::function<void(Channel&)>& attempt) noexcept {
  const MutexLock lock(mutex_);
  if (!ready_ || connection != connection_) return;
  Use([&](Channel& channel) {
    // The next connection puts right whatever a failure has left wrong.
    if (!Quietly([&] { attempt(channel); })) channel.Shut();
  });
}

// Runs `call` without the lock. No reconciliation starts meanwhile.
void Link::Use(const std::function<void(Channel&)>& call) {
  const std::shared_ptr<Channel> channel = channel_;
  ++uses_;
  std::exception_ptr failure;
  try {
    mutex_.Unlocked([&] { call(*channel); });
  } catch (...) {
    failure = std::current_exception();
  }
  if (--uses_ == 0 && !ready_) changed_.NotifyAll();
  if (failure) std::rethrow_exception(failure);
}

std::uint64_t Link::Forget(std::span<const HoldId> holds, std::vector<SlabReturn>& to_send) {
  const MutexLock lock(mutex_);
  to_send = holds_.Remove(holds);
  return connection_;
}

std::uint64_t Link::Resize(HoldId hold, Bytes size, ClaimState state) {
  const MutexLock lock(mutex_);
  holds_.Resize(hold, size, state);
  return connection_;
}

void Link::Remember(const std::string& pool) {
  const MutexLock lock(mutex_);
  pools_.insert(pool);
}

ScopeGuard Link::Report(Reporter reporter) {
  const MutexLock lock(reporters_mutex_);
  const auto entry = reporters_.insert(reporters_.end(), std::move(reporter));
  return ScopeGuard([this, entry] {
    const MutexLock erasing(reporters_mutex_);
    reporters_.erase(entry);
  });
}

bool Link::connected() const {
  const MutexLock lock(mutex_);
  return ready_ && !channel_->IsShut();
}

std::uint64_t Link::token() const {
  const MutexLock lock(mutex_);
  return token_;
}

std::uint64_t Link::connection() const {
  const MutexLock lock(mutex_);
  return connection_;
}

std::uint64_t Link::daemon_id() const {
  const MutexLock lock(mutex_);
  return daemon_id_;
}

std::optional<Failure> Link::Greet(Channel& channel) {
  const auto hello =
      COMMPOOL_MESSAGE(Hello, hello, .protocol_version = kProtocolVersion, .session_token = token(),
                       .exec_lock = exec_lock_.offset(), .namespace_ = BorrowBytes(identity_.space),
                       .job = BorrowBytes(identity_.job));
  const bool on_applications_thread = hello.session_token == 0;
  const Reply reply = channel.Call(
      hello.base, {.silence = kGreetingLimit, .interruptible = on_applications_thread});
  const auto& welcome = COMMPOOL_RESULT(WELCOME, welcome, reply);
  if (welcome.protocol_version < kProtocolVersion) {
    return Failure(Code::kUnavailable, "commpoold ", welcome.daemon_version, " at ", socket_,
                   " is older than this library: it speaks session protocol version ",
                   welcome.protocol_version, ", and libcommpool " COMMPOOL_VERSION " needs ",
                   kProtocolVersion, ".")
        .WithAdvice("Upgrade the daemon.");
  }
  const MutexLock lock(mutex_);
  token_ = welcome.session_token;
  daemon_id_ = welcome.daemon_id;
  lease_ttl_ = FromMilliseconds(welcome.lease_ttl_ms);
  return std::nullopt;
}

void Link::BeatNow() noexcept {
  CallNow(connection(), [&](Channel& channel) { Beat(channel, /*brief=*/true); });
}

void Link::Beat(Channel& channel, bool brief) {
  HeartbeatMessage heartbeat;
  {
    const MutexLock lock(reporters_mutex_);
    for (const Reporter& reporter : reporters_) {
      std::visit([&](auto use) { heartbeat.Add(std::move(use)); }, reporter());
    }
  }
  const Request& request = heartbeat.Finish().base;
  const std::optional<Reply> reply = brief ? channel.Tell(request) : channel.Call(request, {});
  if (!reply) return;
  const auto& news = COMMPOOL_RESULT(NEWS, news, *reply);
  holds_.SetRevoked({news.revoked_lease_ids, news.revoked_lease_ids + news.n_revoked_lease_ids});
  heard_wanted_ = news.wanted != 0;
  if (!brief) holds_.ClaimLost(channel);
  const MutexLock lock(mutex_);
  lease_ttl_ = FromMilliseconds(news.lease_ttl_ms);
  unwanted_ = {
      connection_,
      {news.unwanted_slab_ids, news.unwanted_slab_ids + news.n_unwanted_slab_ids},
      {news.unpublished_lease_ids, news.unpublished_lease_ids + news.n_unpublished_lease_ids}};
}

Link::Unwanted Link::TakeUnwanted() {
  const MutexLock lock(mutex_);
  return std::exchange(unwanted_, {});
}

// Returns false once there is no more need of a connection.
bool Link::Reconnect() {
  const MutexLock lock(mutex_);
  ready_ = false;
  trouble_ = "it has closed the connection";
  while (uses_ > 0) changed_.WaitFor(mutex_, RunningTimeout::kSlice);
  for (Seconds pause = kShortestPause;; pause = std::min(2 * pause, kLongestPause)) {
    channel_.reset();
    if (!IsNeedless()) changed_.WaitFor(mutex_, refusal_ ? kPauseAfterRefusal : pause);
    if (IsNeedless()) return false;
    try {
      const auto channel = mutex_.Unlocked([this] { return std::make_shared<Channel>(socket_); });
      if (IsNeedless()) return false;
      channel_ = channel;  // For Close() to shut.
      refusal_ = mutex_.Unlocked([&] { return Greet(*channel); });
      if (closed_ && mutex_.Unlocked([&] { return SayGoodbye(*channel); })) return false;
      if (refusal_) continue;
      Reconcile(*channel);
      if (closed_) continue;
      ++connection_;
      ready_ = true;
      changed_.NotifyAll();
      return true;
    } catch (const std::exception& error) {
      trouble_ = error.what();
      refusal_.reset();
    }
  }
}

bool Link::IsNeedless() const {
  std::error_code ignored;  // With the directory, the record has gone.
  return closed_ && (!owes_goodbye_ || !std::filesystem::exists(socket_.parent_path(), ignored));
}

// Returns at a moment when the daemon's count is right.
void Link::Reconcile(Channel& channel) {
  mutex_.Unlocked([&, pools = pools_] {
    for (const std::string& pool : pools) {
      try {
        calls::OpenPool(channel, pool, {});
      } catch (const Failure&) {
        if (channel.IsShut()) throw;  // Otherwise the next call on that pool gets the error.
      }
    }
  });
  std::uint64_t removals = 0;
  do {
    removals = holds_.removals();
    mutex_.Unlocked([&] {
      holds_.Reconcile(channel);
      holds_.ClaimLost(channel);
    });
  } while (removals != holds_.removals());
}

void Link::AwaitConnection(Seconds limit) {
  RunningTimeout timeout(limit);
  while (!ready_ || channel_->IsShut()) {
    if (refusal_) throw Failure(*refusal_);
    if (timeout.Spent()) {
      throw Failure(Code::kUnavailable, "waited ", limit.count(), " s for commpoold at ", socket_,
                    " to come back. Slabs already leased stay usable. Last seen: ", trouble_);
    }
    changed_.WaitFor(mutex_, RunningTimeout::kSlice);
    mutex_.Unlocked(CheckInterrupt);
  }
}

bool Link::SayGoodbye(Channel& channel) {
  std::optional<Reply> reply;
  Quietly([&] { reply = channel.Tell(COMMPOOL_MESSAGE(Goodbye, goodbye).base); });
  return reply.has_value();
}

}  // namespace commpool::client
