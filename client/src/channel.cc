#include "client/src/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <string>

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

// A newer daemon may know codes that this library does not.
Code ToCode(int code) {
  const bool known = code >= 1 && code <= static_cast<int>(Code::kInternal);
  return known ? static_cast<Code>(code) : Code::kInternal;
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

Reply Channel::Call(Request& request, Seconds limit, int fd) {
  {
    const std::lock_guard lock(mutex_);
    request.id = ++last_id_;
    calls_[request.id];
  }
  Patience patience(limit);
  Reply reply;
  try {
    Send(request, fd, patience);
    reply = Await(request.id, patience);
  } catch (...) {
    const std::lock_guard lock(mutex_);
    calls_.erase(request.id);
    throw;
  }
  if (reply.message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT_ERROR) {
    throw Failure(ToCode(reply.message->error->code), reply.message->error->message);
  }
  return reply;
}

void Channel::Shut() { ::shutdown(socket_.get(), SHUT_RDWR); }

bool Channel::IsShut() const {
  pollfd hang_up{.fd = socket_.get(), .events = POLLRDHUP};
  return ::poll(&hang_up, 1, 0) > 0;
}

void Channel::Send(const Request& request, int fd, Patience& patience) {
  const std::string payload = Serialize(request);
  for (;;) {
    const Io result = SendPacket(socket_.get(), payload, fd);
    if (result == Io::kDone) return;
    if (result == Io::kClosed) throw Gone();
    if (patience.Spent()) throw Silent();
    Poll(socket_.get(), POLLOUT);
  }
}

Reply Channel::Await(std::uint64_t id, Patience& patience) {
  std::unique_lock lock(mutex_);
  while (!calls_[id].message) {
    if (patience.Spent()) {
      calls_.erase(id);  // Under this lock, so that a late grant is refused and not lost.
      throw Silent();
    }
    if (reading_) {
      changed_.wait_for(lock, Patience::kSlice);
      continue;
    }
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
    if (!reply) continue;
    if (const auto call = calls_.find(reply->message->id); call != calls_.end()) {
      call->second = std::move(*reply);
    } else if (reply->message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT_GRANT) {
      Refuse(reply->message->grant->lease_id);
    }
  }
  return std::move(calls_.extract(id).mapped());
}

std::optional<Reply> Channel::Read() {
  Poll(socket_.get(), POLLIN);
  Packet packet;
  Io result = Io::kWouldBlock;
  Reply reply;
  reply.fd = PrivateFd([&] {
    result = ReceivePacket(socket_.get(), storage_, packet);
    return std::move(packet.fd);
  });
  if (result == Io::kWouldBlock) return std::nullopt;
  if (result == Io::kClosed) throw Gone();
  reply.message.reset(commpool__v1__session_reply__unpack(
      nullptr, packet.payload.size(),
      reinterpret_cast<const std::uint8_t*>(packet.payload.data())));
  if (!reply.message || packet.too_long) {
    Shut();
    throw Failure(Code::kUnavailable, "what listens at ", path_,
                  " does not speak commpool's session protocol");
  }
  return reply;
}

// Gives back a lease that came after its caller had given up. Nobody waits for the reply.
void Channel::Refuse(std::uint64_t lease_id) {
  Commpool__V1__SlabReturn slab = COMMPOOL__V1__SLAB_RETURN__INIT;
  slab.lease_id = lease_id;
  Commpool__V1__SlabReturn* slabs = &slab;
  Commpool__V1__ReleaseSlabs release = COMMPOOL__V1__RELEASE_SLABS__INIT;
  release.n_slabs = 1;
  release.slabs = &slabs;
  Request request = COMMPOOL__V1__SESSION_REQUEST__INIT;
  request.id = ++last_id_;
  request.call_case = COMMPOOL__V1__SESSION_REQUEST__CALL_RELEASE_SLABS;
  request.release_slabs = &release;
  SendPacket(socket_.get(), Serialize(request));
}

Failure Channel::Gone() const {
  return Failure(Code::kUnavailable, "commpoold at ", path_,
                 " has closed the session. Slabs already leased stay usable; for new ones, start "
                 "it and connect again.");
}

Failure Channel::Silent() const {
  return Failure(Code::kUnavailable, "commpoold at ", path_,
                 " did not answer in time: see whether it is stopped");
}

}  // namespace commpool::client
