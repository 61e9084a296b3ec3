#include "client/src/session/link.h"

#include <algorithm>

#include "client/src/session/calls.h"
#include "client/src/session/messages.h"
#include "common/packet_socket.h"
#include "common/paths.h"

namespace commpool::client {
namespace {

constexpr Seconds kGreetingLimit{10};
constexpr Seconds kShortestPause{0.005};
constexpr Seconds kLongestPause{0.1};
// A call that this many connections have ended under is more likely their cause than their victim.
constexpr int kMaxAttempts = 16;
// As many as the daemon reads.
constexpr std::size_t kMaxReports = 256;

Seconds FromMilliseconds(std::uint64_t count) { return Seconds(static_cast<double>(count) / 1000); }

}  // namespace

// Keeps a reconciliation from starting. It is made with the lock held, and leaves it free.
class Link::Use {
 public:
  Use(Link& link, Lock& lock) : link_(link), channel_(link.channel_) {
    ++link.uses_;
    lock.unlock();
  }
  Use(const Use&) = delete;
  ~Use() {
    const Lock lock(link_.mutex_);
    if (--link_.uses_ == 0 && !link_.ready_) link_.changed_.notify_all();
  }

  Channel& channel() const { return *channel_; }

 private:
  Link& link_;
  const std::shared_ptr<Channel> channel_;
};

Link::Link(std::filesystem::path socket)
    : socket_(std::move(socket)),
      exec_lock_(ExecLocksPath(socket_)),
      channel_(std::make_shared<Channel>(socket_)),
      ready_(true) {
  Greet(*channel_);
}

void Link::Run() {
  for (Lock lock(mutex_);; lock.lock()) {
    // Three beats can be late before a lease expires, and a revocation is heard within a second.
    const Seconds interval = std::clamp(lease_ttl_ / 4, Seconds(0.005), Seconds(1));
    std::shared_ptr<Channel> channel = channel_;
    lock.unlock();
    if (channel->AwaitShut(interval)) {
      channel.reset();
      if (!Reconnect()) return;
      continue;
    }
    try {
      Beat(*channel);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next may get through.
    }
  }
}

bool Link::Close() {
  bool heard = false;
  CallNow(connection(), [&](Channel& channel) {
    {
      const Lock lock(mutex_);
      closed_ = true;  // Now, since the daemon hangs up after a goodbye.
    }
    heard = SayGoodbye(channel);
    const Lock lock(mutex_);
    owes_goodbye_ = !heard && asked_;
    channel.Shut();
  });
  const Lock lock(mutex_);
  if (!std::exchange(closed_, true)) {
    owes_goodbye_ = asked_;
    if (channel_) channel_->Shut();
  }
  changed_.notify_all();
  return !owes_goodbye_;
}

void Link::Call(Seconds timeout, const std::function<void(const Attempt&)>& attempt) {
  const bool waits = timeout > Seconds::zero();
  const Deadline deadline(timeout);
  for (int count = 1;; ++count) {
    Lock lock(mutex_);
    if (!ready_ || count > 1) AwaitConnection(lock, waits ? deadline.left() : lease_ttl_);
    const std::uint64_t connection = connection_;
    asked_ = true;
    const Use use(*this, lock);
    try {
      return attempt({use.channel(), connection, Wait::For(deadline.left()), count > 1});
    } catch (const ConnectionLost&) {
      if (count == kMaxAttempts) throw;
    }
  }
}

void Link::CallNow(std::uint64_t connection,
                   const std::function<void(Channel&)>& attempt) noexcept {
  Lock lock(mutex_);
  if (!ready_ || connection != connection_) return;
  const Use use(*this, lock);
  try {
    attempt(use.channel());
  } catch (const std::exception&) {
    use.channel().Shut();  // The reconciliation puts right whatever this has left wrong.
  }
}

std::uint64_t Link::Forget(std::span<const SlabReturn> holds, std::vector<SlabReturn>& to_send) {
  const Lock lock(mutex_);
  to_send = holds_.Remove(holds);
  return connection_;
}

void Link::Remember(const std::string& pool) {
  const Lock lock(mutex_);
  pools_.insert(pool);
}

std::shared_ptr<void> Link::Report(Reporter reporter) {
  const Lock lock(reporters_mutex_);
  const auto entry = reporters_.insert(reporters_.end(), std::move(reporter));
  return {nullptr, [this, entry](void*) {
            const Lock erasing(reporters_mutex_);
            reporters_.erase(entry);
          }};
}

bool Link::connected() const {
  const Lock lock(mutex_);
  return ready_ && !channel_->IsShut();
}

std::uint64_t Link::connection() const {
  const Lock lock(mutex_);
  return connection_;
}

std::uint64_t Link::daemon_id() const {
  const Lock lock(mutex_);
  return daemon_id_;
}

// Only one thread at a time greets, so it may read what only this writes. The first is the
// application's.
void Link::Greet(Channel& channel) {
  Commpool__V1__Hello hello = COMMPOOL__V1__HELLO__INIT;
  hello.protocol_version = kProtocolVersion;
  hello.session_token = token_;
  hello.exec_lock = exec_lock_.offset();
  COMMPOOL_REQUEST(HELLO, hello, hello);
  const Reply reply =
      channel.Call(request, {.silence = kGreetingLimit, .interruptible = token_ == 0});
  const auto& welcome = COMMPOOL_RESULT(WELCOME, welcome, reply);
  if (welcome.protocol_version < kProtocolVersion) {
    throw Failure(Code::kUnavailable, "commpoold ", welcome.daemon_version, " at ", socket_,
                  " is older than this library: it speaks session protocol version ",
                  welcome.protocol_version, ", and libcommpool " COMMPOOL_VERSION " needs ",
                  kProtocolVersion, ". Upgrade the daemon.");
  }
  const Lock lock(mutex_);
  token_ = welcome.session_token;
  daemon_id_ = welcome.daemon_id;
  lease_ttl_ = FromMilliseconds(welcome.lease_ttl_ms);
}

void Link::Beat(Channel& channel) {
  Repeated<Commpool__V1__GroupUse> uses;
  {
    const Lock lock(reporters_mutex_);
    std::size_t count = 0;
    for (const Reporter& reporter : reporters_) {
      if (++count > kMaxReports) break;
      const GroupUse use = reporter();
      Commpool__V1__GroupUse message = COMMPOOL__V1__GROUP_USE__INIT;
      message.group_id = use.group_id;
      message.rank = use.rank;
      message.live_bytes = use.live;
      message.peak_live_bytes = use.peak_live;
      uses.Add(message);
    }
  }
  Commpool__V1__Heartbeat heartbeat = COMMPOOL__V1__HEARTBEAT__INIT;
  uses.LendTo(heartbeat.groups, heartbeat.n_groups);
  COMMPOOL_REQUEST(HEARTBEAT, heartbeat, heartbeat);
  const Reply reply = channel.Call(request, {});
  const auto& news = COMMPOOL_RESULT(NEWS, news, reply);
  holds_.SetRevoked({news.revoked_lease_ids, news.revoked_lease_ids + news.n_revoked_lease_ids});
  holds_.ClaimLost(channel);
  const Lock lock(mutex_);
  lease_ttl_ = FromMilliseconds(news.lease_ttl_ms);
}

// Returns false once there is no more need of a connection.
bool Link::Reconnect() {
  Lock lock(mutex_);
  ready_ = false;
  trouble_ = "it has closed the connection";
  changed_.wait(lock, [this] { return uses_ == 0; });
  const auto needless = [this] {
    std::error_code ignored;  // With the directory, the record has gone.
    return closed_ && (!owes_goodbye_ || !std::filesystem::exists(socket_.parent_path(), ignored));
  };
  for (Seconds pause = kShortestPause;; pause = std::min(2 * pause, kLongestPause)) {
    channel_.reset();
    if (changed_.wait_for(lock, pause, needless)) return false;
    try {
      lock.unlock();
      const auto channel = std::make_shared<Channel>(socket_);
      lock.lock();
      if (needless()) return false;
      channel_ = channel;  // For Close() to shut.
      const bool closed = closed_;
      lock.unlock();
      Greet(*channel);
      if (closed && SayGoodbye(*channel)) return false;
      Reconcile(*channel, lock);
      if (closed_) continue;
      ++connection_;
      ready_ = true;
      changed_.notify_all();
      return true;
    } catch (const std::exception& error) {
      if (!lock.owns_lock()) lock.lock();
      trouble_ = error.what();
    }
  }
}

// Takes the lock, at a moment when the daemon's count is right.
void Link::Reconcile(Channel& channel, Lock& lock) {
  lock.lock();
  const std::set<std::string> pools = pools_;
  lock.unlock();
  for (const std::string& pool : pools) {
    try {
      calls::OpenPool(channel, pool, {});
    } catch (const Failure&) {
      if (channel.IsShut()) throw;  // Otherwise the next call on that pool gets the error.
    }
  }
  for (;; lock.unlock()) {
    const std::uint64_t removals = holds_.removals();
    holds_.Reconcile(channel);
    holds_.ClaimLost(channel);
    lock.lock();
    if (removals == holds_.removals()) return;
  }
}

void Link::AwaitConnection(Lock& lock, Seconds limit) {
  RunningTimeout running(limit);
  while (!ready_ || channel_->IsShut()) {
    if (running.Spent()) {
      throw Failure(Code::kUnavailable, "waited ", limit.count(), " s for commpoold at ", socket_,
                    " to come back. Slabs already leased stay usable. Last seen: ", trouble_);
    }
    changed_.wait_for(lock, RunningTimeout::kSlice);
    lock.unlock();
    CheckInterrupt();
    lock.lock();
  }
}

bool Link::SayGoodbye(Channel& channel) {
  Commpool__V1__Goodbye goodbye = COMMPOOL__V1__GOODBYE__INIT;
  COMMPOOL_REQUEST(GOODBYE, goodbye, goodbye);
  try {
    return channel.Tell(request).has_value();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace commpool::client
