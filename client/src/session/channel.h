// Calls to the daemon over the session socket.
#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "client/src/base/interrupt.h"
#include "client/src/base/process.h"
#include "client/src/base/timeouts.h"
#include "client/src/session/exit_notice.h"
#include "common/mutex.h"
#include "commpool/v1/session.pb-c.h"

namespace commpool::client {

// The `base` of any message that a SessionRequest can carry.
using Request = ProtobufCMessage;

struct Reply {
  struct Free {
    void operator()(Commpool__V1__SessionReply* reply) const {
      commpool__v1__session_reply__free_unpacked(reply, nullptr);
    }
  };

  std::unique_ptr<Commpool__V1__SessionReply, Free> message;
  PrivateFd fd;
};

// So that a call fits in one packet.
inline constexpr std::size_t kMaxReturnsInCall = 2048;

// How long a call may take. It is given up once its timeout has passed and nothing at all, not even
// the answer to a heartbeat, has come from the daemon for `silence`.
struct Wait {
  // Longer than the daemon lets a request wait for its own work.
  static constexpr Seconds kAnswerLimit{60};
  static constexpr Seconds kBriefSilence{3};

  // A caller who names no timeout would rather sit out a stall than fail.
  static Wait For(Seconds timeout) {
    return {timeout, timeout > Seconds::zero() ? kBriefSilence : kAnswerLimit, true};
  }

  Seconds timeout{};  // That the request carries.
  Seconds silence = kAnswerLimit;
  bool interruptible = false;  // Those of the application's threads are.
};

// The connection has ended, and the call may or may not have taken effect.
class ConnectionLost : public Failure {
 public:
  using Failure::Failure;
};

inline Failure NoFdToSpare() {
  return Failure(Code::kInternal, "cannot receive an fd: this process has too many open files");
}

// Matches replies to requests. There is no reader thread: whichever caller is waiting reads for all
// of them, so a call alone costs no thread switch. Thread-safe.
class Channel {
 public:
  // Throws kUnavailable if nothing listens at `socket`.
  explicit Channel(std::filesystem::path socket);

  // Sends `request`, with `fd` unless that is -1, and waits for the reply. Throws the daemon's
  // error, ConnectionLost, or kUnavailable if it does not answer in time.
  Reply Call(const Request& request, Wait wait, int fd = -1);

  // For a request that gives something back, which must not depend on the daemon. It waits a moment
  // for the reply, so that whatever the caller does next finds the room free. Once one such reply
  // is overdue, none is waited for until the daemon speaks again. Returns the reply if it came, an
  // error too. Throws only ConnectionLost.
  std::optional<Reply> Tell(const Request& request);

  // Makes every call fail, those in progress too.
  void Shut();
  // Whether either side has ended the connection.
  bool IsShut() const { return AwaitShut({}); }
  bool AwaitShut(Seconds limit) const;

 private:
  // A call in progress.
  struct Pending {
    Reply reply;  // Its message is null until it comes.
    CondVar wake;
  };

  std::uint64_t Begin();
  void Send(std::uint64_t id, const Request& request, int fd, Wait wait);
  Reply Await(std::uint64_t id, Wait wait);
  bool AwaitOneSlice(Pending& call) COMMPOOL_REQUIRES(mutex_);
  void PassOnReading() COMMPOOL_REQUIRES(mutex_);
  void ReadOne(std::chrono::milliseconds limit) COMMPOOL_REQUIRES(mutex_);
  void Deliver(Reply reply) COMMPOOL_REQUIRES(mutex_);
  std::optional<Reply> Read(std::chrono::milliseconds limit);
  void GiveUp(std::uint64_t id);
  void Refuse(const Reply& reply) COMMPOOL_REQUIRES(mutex_);
  void Post(const Request& request) COMMPOOL_REQUIRES(mutex_);
  [[noreturn]] void Lose(std::string_view why);

  const std::filesystem::path path_;
  const PrivateFd socket_;
  const ExitNotice exit_notice_;
  std::vector<char> storage_;  // The reader's.

  Mutex mutex_;
  bool reading_ COMMPOOL_GUARDED_BY(mutex_) = false;
  bool overdue_ COMMPOOL_GUARDED_BY(mutex_) = false;  // See Tell().
  std::uint64_t last_id_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  std::uint64_t replies_ COMMPOOL_GUARDED_BY(mutex_) = 0;
  std::map<std::uint64_t, Pending> calls_ COMMPOOL_GUARDED_BY(mutex_);
  // Each is woken by its own reply, or to take over the reading.
  std::list<Pending*> sleepers_ COMMPOOL_GUARDED_BY(mutex_);
};

}  // namespace commpool::client
