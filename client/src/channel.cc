#include "client/src/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <string>

#include "client/src/messages.h"
#include "common/packet_socket.h"

namespace commpool::client {
namespace {

void Poll(int socket, short events) {
  pollfd wanted{.fd = socket, .events = events};
  ::poll(&wanted, 1, static_cast<int>(Patience::kSlice.count()));
}

std::string Serialize(const Request& request) {
  std::string payload(commpool__v1__session_request__get_packed_size(&request), '\0');
  commpool__v1__session_request__pack(&request, reinterpret_cast<std::uint8_t*>(payload.data()));
  return payload;
}

}  // namespace

Channel::Channel(std::filesystem::path socket)
    : path_(std::move(socket)), socket_(NewPacketSocket), storage_(kMaxPacketBytes) {
  const sockaddr_un address = SocketAddress(path_);
  int error = 0;
  // EAGAIN means that the daemon's backlog is full, as when every rank of a job starts at once.
  PollUntil(Seconds(10), [&] {
    const auto* generic = reinterpret_cast<const sockaddr*>(&address);
    error = ::connect(socket_.get(), generic, sizeof address) == 0 ? 0 : errno;
    return error != EAGAIN;
  });
  if (error == EACCES) throw ErrnoFailure(error, "cannot connect to commpoold at ", path_);
  if (error != 0) {
    throw Failure(Code::kUnavailable, "no commpool daemon at ", path_, " (",
                  std::generic_category().message(error),
                  "). Start commpoold, set COMMPOOL_DIR to its directory, or put "
                  "`commpoolctl run --` before your command.");
  }
}

Reply Channel::Call(Request& request, Wait wait, int fd) {
  {
    const std::lock_guard lock(mutex_);
    request.id = ++last_id_;
    calls_[request.id];
  }
  Reply reply;
  try {
    Send(request, fd, std::max(wait.timeout, wait.silence));
    reply = Await(request.id, wait);
  } catch (...) {
    GiveUp(request.id);
    throw;
  }
  if (reply.message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT_ERROR) {
    throw Failure(ToCode(reply.message->error->code), reply.message->error->message)
        .SetDeviceFull(reply.message->error->device_full != 0);
  }
  return reply;
}

void Channel::Shut() { ::shutdown(socket_.get(), SHUT_RDWR); }

bool Channel::AwaitShut(Seconds limit) const {
  pollfd hang_up{.fd = socket_.get(), .events = POLLRDHUP};
  return ::poll(&hang_up, 1, static_cast<int>(Milliseconds(limit))) > 0;
}

// A request that cannot be sent ends the connection, so that the next one's recount makes up for
// it.
void Channel::Send(const Request& request, int fd, Seconds limit) {
  const std::string payload = Serialize(request);
  for (Patience patience(limit);; Poll(socket_.get(), POLLOUT)) {
    Io result = Io::kWouldBlock;
    try {
      result = SendPacket(socket_.get(), payload, fd);
    } catch (const Failure& failure) {
      Lose(failure.what());
    }
    if (result == Io::kDone) return;
    if (result == Io::kClosed) Lose("it has hung up");
    if (patience.Spent()) Lose("it has stopped reading");
  }
}

Reply Channel::Await(std::uint64_t id, Wait wait) {
  Patience timeout(wait.timeout);
  Patience answer(wait.timeout + Wait::kAnswerLimit);
  Patience silence(wait.silence);
  std::unique_lock lock(mutex_);
  for (std::uint64_t replies = replies_;;) {
    if (calls_[id].message) return std::move(calls_.extract(id).mapped());
    if (std::exchange(replies, replies_) != replies_) silence = Patience(wait.silence);
    const bool silent = silence.Spent();
    if ((timeout.Spent() && silent) || answer.Spent()) {
      throw DaemonSilent(Code::kUnavailable, "commpoold at ", path_,
                         " did not answer in time: see whether it is stopped");
    }
    if (reading_) {
      changed_.wait_for(lock, Patience::kSlice);
    } else {
      reading_ = true;
      lock.unlock();
      std::optional<Reply> reply;
      std::exception_ptr failure;
      try {
        reply = Read();
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      reading_ = false;
      changed_.notify_all();
      if (failure) std::rethrow_exception(failure);
      if (reply) Deliver(std::move(*reply));
    }
    if (wait.timeout > Seconds::zero() && !calls_[id].message) {
      lock.unlock();
      CheckInterrupt();
      lock.lock();
    }
  }
}

// REQUIRES: the lock is held.
void Channel::Deliver(Reply reply) {
  ++replies_;
  if (const auto call = calls_.find(reply.message->id); call != calls_.end()) {
    call->second = std::move(reply);
  } else {
    Refuse(reply);
  }
}

std::optional<Reply> Channel::Read() {
  Poll(socket_.get(), POLLIN);
  Packet packet;
  Io result = Io::kWouldBlock;
  Reply reply;
  try {
    reply.fd = PrivateFd([&] {
      result = ReceivePacket(socket_.get(), storage_, packet);
      return std::move(packet.fd);
    });
  } catch (const Failure& failure) {
    Lose(failure.what());
  }
  if (result == Io::kWouldBlock) return std::nullopt;
  if (result == Io::kClosed) Lose("it has hung up");
  reply.message.reset(commpool__v1__session_reply__unpack(
      nullptr, packet.payload.size(),
      reinterpret_cast<const std::uint8_t*>(packet.payload.data())));
  if (!reply.message || packet.too_long) {
    Lose("what listens there does not speak commpool's session protocol");
  }
  return reply;
}

void Channel::GiveUp(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const Reply reply = std::move(calls_.extract(id).mapped());
  if (reply.message) return Refuse(reply);
  Commpool__V1__Cancel cancel = COMMPOOL__V1__CANCEL__INIT;
  cancel.request_id = id;
  COMMPOOL_REQUEST(CANCEL, cancel, cancel);
  Post(request);
}

// Gives back a hold that came after its caller had given up. REQUIRES: the lock is held.
void Channel::Refuse(const Reply& reply) {
  if (reply.message->result_case != COMMPOOL__V1__SESSION_REPLY__RESULT_GRANT) return;
  auto returns = ToProto({{{LeaseId{reply.message->grant->lease_id}, /*unclean=*/false}}});
  Commpool__V1__ReleaseSlabs release = COMMPOOL__V1__RELEASE_SLABS__INIT;
  returns.LendTo(release.slabs, release.n_slabs);
  COMMPOOL_REQUEST(RELEASE_SLABS, release_slabs, release);
  Post(request);
}

// Sends a request whose reply nobody waits for. REQUIRES: the lock is held.
void Channel::Post(Request& request) {
  request.id = ++last_id_;
  try {
    Send(request, -1, {});
  } catch (const ConnectionLost&) {  // NOLINT(bugprone-empty-catch): which has the same effect.
  }
}

void Channel::Lose(std::string_view why) {
  Shut();
  throw ConnectionLost(Code::kUnavailable, "lost the connection to commpoold at ", path_, ": ",
                       why);
}

}  // namespace commpool::client
