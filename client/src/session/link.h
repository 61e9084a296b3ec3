// A session's way to the daemon, which outlasts any one connection and any one daemon.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <set>
#include <string>
#include <variant>

#include "client/src/base/scope_guard.h"
#include "client/src/session/exec_lock.h"
#include "client/src/session/hold_table.h"
#include "client/src/session/messages.h"
#include "common/mutex.h"

namespace commpool::client {

// Thread-safe. Run() sends the heartbeats and, when the connection ends, makes the next one.
class Link {
 public:
  // One try at a call.
  struct Attempt {
    Channel& channel;
    std::uint64_t connection;  // Counts them.
    Wait wait;                 // What is left of the call's timeout.
    bool again;                // An earlier try may have taken effect.

    // If the message has a timeout, it gets what is left of the call's.
    Reply Ask(auto& message, int fd = -1) const {
      if constexpr (requires { message.timeout_ms; })
        message.timeout_ms = Milliseconds(wait.timeout);
      return channel.Call(message.base, wait, fd);
    }
  };

  using Reporter = std::function<std::variant<GroupUse, RegionUse, KeepsSlabs>()>;

  // What a daemon wants let go of, and the number of the connection on which it said so.
  struct Unwanted {
    std::uint64_t connection = 0;
    std::vector<std::uint64_t> slabs;
    std::vector<std::uint64_t> unpublished;  // Leases, by the daemon's ids.
  };

  // Throws kUnavailable if no daemon is there now, or it is older than this library.
  Link(std::filesystem::path socket, Identity identity);

  // Returns once Close() has been called and the daemon knows.
  void Run();
  // Returns false if Run() will go on until a daemon is there to hear of it. The holds would
  // otherwise stay charged for as long as this process lives.
  bool Close();

  // Returns `attempt(Attempt)`, and tries again on the next connection if that one ends under it.
  // While there is no daemon it waits for `timeout`, or if that is 0 for one lease TTL, and then
  // throws kUnavailable. No reconciliation overlaps an attempt, so it may add to holds().
  auto Call(Seconds timeout, const auto& attempt) {
    using Result = decltype(attempt(std::declval<Attempt>()));
    if constexpr (std::is_void_v<Result>) {
      Try(timeout, attempt);
    } else {
      Result result{};
      Try(timeout, [&](const Attempt& each) { result = attempt(each); });
      return result;
    }
  }
  // The same on this connection only, with no wait for another. It throws nothing.
  void CallNow(std::uint64_t connection, const std::function<void(Channel&)>& attempt) noexcept;

  // Removes holds. The daemon learns of that either on the connection of the number returned, from
  // the caller, or in the next reconciliation.
  std::uint64_t Forget(std::span<const HoldId> holds, std::vector<SlabReturn>& to_send);

  // The same for a claim's new size.
  std::uint64_t Resize(HoldId hold, Bytes size, ClaimState state);

  HoldTable& holds() { return holds_; }
  // Has each new connection open the pool too.
  void Remember(const std::string& pool);

  // Each heartbeat calls `reporter`, until the result is destroyed.
  ScopeGuard Report(Reporter reporter);

  // Sends a heartbeat now, if the daemon is there, and does not wait long for the answer.
  void BeatNow() noexcept;
  // As of the latest heartbeat. A second call finds none.
  Unwanted TakeUnwanted();
  // As News.wanted of the latest heartbeat.
  bool heard_wanted() const { return heard_wanted_; }

  bool connected() const;
  std::uint64_t token() const;
  std::uint64_t connection() const;
  std::uint64_t daemon_id() const;

 private:
  void Try(Seconds timeout, const std::function<void(const Attempt&)>& attempt);
  // Returns the refusal of a daemon that is older than this library.
  [[nodiscard]] std::optional<Failure> Greet(Channel& channel);
  void Beat(Channel& channel, bool brief);
  bool Reconnect();
  bool IsNeedless() const COMMPOOL_REQUIRES(mutex_);
  void Reconcile(Channel& channel) COMMPOOL_REQUIRES(mutex_);
  void AwaitConnection(Seconds limit) COMMPOOL_REQUIRES(mutex_);
  void Use(const std::function<void(Channel&)>& call) COMMPOOL_REQUIRES(mutex_);
  static bool SayGoodbye(Channel& channel);

  const std::filesystem::path socket_;
  const Identity identity_;
  const ExecLock exec_lock_;
  HoldTable holds_;
  std::atomic<bool> heard_wanted_ = false;

  mutable Mutex mutex_;
  CondVar changed_;
  // The newest, or null. Calls may use it only if `ready_`.
  std::shared_ptr<Channel> channel_ COMMPOOL_GUARDED_BY(mutex_);
  bool ready_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::uint64_t connection_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  int uses_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  // So the daemon may count a hold, even one whose grant never came.
  bool asked_ COMMPOOL_GUARDED_BY(mutex_) = false;
  bool closed_ COMMPOOL_GUARDED_BY(mutex_) = false;
  bool owes_goodbye_ COMMPOOL_GUARDED_BY(mutex_) = false;
  std::string trouble_ COMMPOOL_GUARDED_BY(mutex_);  // Why the last try to reconnect failed.
  std::optional<Failure> refusal_ COMMPOOL_GUARDED_BY(mutex_);  // That try's, from Greet().
  std::set<std::string> pools_ COMMPOOL_GUARDED_BY(mutex_);
  std::uint64_t token_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  std::uint64_t daemon_id_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  Unwanted unwanted_ COMMPOOL_GUARDED_BY(mutex_);
  Seconds lease_ttl_ COMMPOOL_GUARDED_BY(mutex_){};

  Mutex reporters_mutex_;
  std::list<Reporter> reporters_ COMMPOOL_GUARDED_BY(reporters_mutex_);
};

}  // namespace commpool::client
