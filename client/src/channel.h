// Calls to the daemon over the session socket.
#pragma once

#include <condition_variable>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/src/patience.h"
#include "client/src/process.h"
#include "commpool/v1/session.pb-c.h"

namespace commpool::client {

using Request = Commpool__V1__SessionRequest;

struct Reply {
  struct Free {
    void operator()(Commpool__V1__SessionReply* reply) const {
      commpool__v1__session_reply__free_unpacked(reply, nullptr);
    }
  };

  std::unique_ptr<Commpool__V1__SessionReply, Free> message;
  PrivateFd fd;
};

// Matches replies to requests. There is no reader thread: whichever caller is waiting reads for all
// of them, so a call alone costs no thread switch. Thread-safe.
class Channel {
 public:
  // Throws kUnavailable if nothing listens at `socket`.
  explicit Channel(std::filesystem::path socket);

  // Sends `request`, with `fd` unless that is -1, and waits for the reply. Throws the daemon's
  // error, or kUnavailable if it is gone or silent for `limit`.
  Reply Call(Request& request, Seconds limit, int fd = -1);

  // Makes every call fail, those in progress too.
  void Shut();
  // Whether either side has ended the connection.
  bool IsShut() const;

  const std::filesystem::path& path() const { return path_; }

 private:
  void Send(const Request& request, int fd, Patience& patience);
  Reply Await(std::uint64_t id, Patience& patience);
  std::optional<Reply> Read();
  void Refuse(std::uint64_t lease_id);
  Failure Gone() const;
  Failure Silent() const;

  const std::filesystem::path path_;
  const PrivateFd socket_;
  std::vector<char> storage_;  // The reader's.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool reading_ = false;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, Reply> calls_;  // In progress. The message is null until it comes.
};

}  // namespace commpool::client
