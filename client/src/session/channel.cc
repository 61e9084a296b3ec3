#include "client/src/session/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <string>

#include "client/src/session/messages.h"
#include "common/check.h"
#include "common/packet_socket.h"

namespace commpool::client {
namespace {

// How many slices Tell() waits.
constexpr int kTellSlices = 2;

void Poll(int socket, short events, std::chrono::milliseconds limit = RunningTimeout::kSlice) {
  pollfd wanted{.fd = socket, .events = events};
  ::poll(&wanted, 1, static_cast<int>(limit.count()));
}

// Packs a SessionRequest whose `call` is the field of `message`'s type.
std::string Serialize(std::uint64_t id, const Request& message) {
  Commpool__V1__SessionRequest request = COMMPOOL__V1__SESSION_REQUEST__INIT;
  const std::span fields(request.base.descriptor->fields, request.base.descriptor->n_fields);
  const auto field =
      std::ranges::find(fields, message.descriptor, &ProtobufCFieldDescriptor::descriptor);
  COMMPOOL_CHECK(field != fields.end(), message.descriptor->name);
  request.id = id;
  request.call_case = static_cast<Commpool__V1__SessionRequest__CallCase>(field->id);
  // The calls are a union of pointers, so any member will do.
  request.hello = reinterpret_cast<Commpool__V1__Hello*>(const_cast<Request*>(&message));
  std::string payload(commpool__v1__session_request__get_packed_size(&request), '\0');
  commpool__v1__session_request__pack(&request, reinterpret_cast<std::uint8_t*>(payload.data()));
  return payload;
}

}  // namespace

Channel::Channel(std::filesystem::path socket)
    : path_(std::move(socket)),
      socket_(NewPacketSocket),
      exit_notice_(socket_.get(), Serialize(0, COMMPOOL_MESSAGE(AnnounceExit, announce_exit).base)),
      storage_(kMaxPacketBytes) {
  int error = 0;
  // EAGAIN means that the daemon's backlog is full, as when every rank of a job starts at once.
  PollUntil(Seconds(10), [&] { return (error = Connect(socket_.get(), path_)) != EAGAIN; });
  if (error == EACCES) throw ErrnoFailure(error, "cannot connect to commpoold at ", path_);
  if (error != 0) {
    throw Failure(Code::kUnavailable, "no commpool daemon at ", path_, " (",
                  std::generic_category().message(error), ").")
        .WithAdvice(
            "Start commpoold, set COMMPOOL_DIR to its directory, or put `commpoolctl run --` "
            "before your command.");
  }
}

Reply Channel::Call(const Request& request, Wait wait, int fd) {
  const std::uint64_t id = Begin();
  Reply reply;
  try {
    Send(id, request, fd, wait);
    reply = Await(id, wait);
  } catch (...) {
    GiveUp(id);
    throw;
  }
  if (reply.message->result_case == COMMPOOL__V1__SESSION_REPLY__RESULT_ERROR) {
    throw Failure(ToCode(reply.message->error->code), reply.message->error->message)
        .WithAdvice(reply.message->error->advice)
        .SetDeviceFull(reply.message->error->device_full != 0);
  }
  return reply;
}

std::optional<Reply> Channel::Tell(const Request& request) {
  const std::uint64_t id = Begin();
  try {
    Send(id, request, -1, {.silence = {}});
    const MutexLock lock(mutex_);
    Pending& call = calls_.at(id);
    // Whoever reads next hears the daemon again, but there may be nobody until the next heartbeat.
    if (overdue_ && !reading_) {
      ReadOne({});
      PassOnReading();
    }
    for (int slice = 0; slice < kTellSlices && !overdue_; ++slice) {
      if (AwaitOneSlice(call)) break;
    }
  } catch (...) {
    const MutexLock lock(mutex_);
    calls_.erase(id);
    throw;
  }
  const MutexLock lock(mutex_);
  Reply reply = std::move(calls_.extract(id).mapped().reply);
  if (reply.message) return reply;
  overdue_ = true;
  return std::nullopt;
}

std::uint64_t Channel::Begin() {
  const MutexLock lock(mutex_);
  return calls_.try_emplace(++last_id_).first->first;
}

void Channel::Shut() { ::shutdown(socket_.get(), SHUT_RDWR); }

bool Channel::AwaitShut(Seconds limit) const {
  pollfd hang_up{.fd = socket_.get(), .events = POLLRDHUP};
  return ::poll(&hang_up, 1, static_cast<int>(Milliseconds(limit))) > 0;
}

// A request that cannot be sent ends the connection, so that the next one's reconciliation makes up
// for it.
void Channel::Send(std::uint64_t id, const Request& request, int fd, Wait wait) {
  const std::string payload = Serialize(id, request);
  for (RunningTimeout running(std::max(wait.timeout, wait.silence));;
       Poll(socket_.get(), POLLOUT)) {
    Io result = Io::kWouldBlock;
    try {
      result = SendPacket(socket_.get(), payload, fd);
    } catch (const Failure& failure) {
      Lose(failure.what());
    }
    if (result == Io::kDone) return;
    if (result == Io::kClosed) Lose("it has hung up");
    if (running.Spent()) Lose("it has stopped reading");
    if (wait.interruptible) CheckInterrupt();
  }
}

Reply Channel::Await(std::uint64_t id, Wait wait) {
  RunningTimeout timeout(wait.timeout);
  RunningTimeout answer(wait.timeout + Wait::kAnswerLimit);
  RunningTimeout silence(wait.silence);
  const MutexLock lock(mutex_);
  Pending& call = calls_.at(id);
  for (std::uint64_t replies = replies_; !AwaitOneSlice(call);) {
    if (std::exchange(replies, replies_) != replies_) silence = RunningTimeout(wait.silence);
    const bool silent = silence.Spent();
    if ((timeout.Spent() && silent) || answer.Spent()) {
      throw Failure(Code::kUnavailable, "commpoold at ", path_,
                    " did not answer in time: see whether it is stopped");
    }
    if (wait.interruptible) mutex_.Unlocked(CheckInterrupt);
  }
  return std::move(calls_.extract(id).mapped().reply);
}

// Reads for everyone, or sleeps while another does. Returns whether the call has its reply.
bool Channel::AwaitOneSlice(Pending& call) {
  const auto end = std::chrono::steady_clock::now() + RunningTimeout::kSlice;
  for (auto left = RunningTimeout::kSlice; !call.reply.message && left.count() > 0;) {
    if (reading_) {
      const auto place = sleepers_.insert(sleepers_.end(), &call);
      call.wake.WaitFor(mutex_, left);
      sleepers_.erase(place);
    } else {
      ReadOne(left);
    }
    if (call.reply.message) break;
    left = std::chrono::ceil<std::chrono::milliseconds>(end - std::chrono::steady_clock::now());
  }
  PassOnReading();
  return call.reply.message != nullptr;
}

void Channel::PassOnReading() {
  if (!reading_ && !sleepers_.empty()) sleepers_.front()->wake.NotifyOne();
}

void Channel::ReadOne(std::chrono::milliseconds limit) {
  reading_ = true;
  std::optional<Reply> reply;
  try {
    reply = mutex_.Unlocked([&] { return Read(limit); });
  } catch (...) {
    reading_ = false;
    PassOnReading();  // The next reader will fail too.
    throw;
  }
  reading_ = false;
  if (reply) Deliver(std::move(*reply));
}

void Channel::Deliver(Reply reply) {
  ++replies_;
  overdue_ = false;
  const auto call = calls_.find(reply.message->id);
  if (call == calls_.end()) return Refuse(reply);
  call->second.reply = std::move(reply);
  call->second.wake.NotifyOne();
}

std::optional<Reply> Channel::Read(std::chrono::milliseconds limit) {
  Poll(socket_.get(), POLLIN, limit);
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
  const MutexLock lock(mutex_);
  const Reply reply = std::move(calls_.extract(id).mapped().reply);
  if (reply.message) return Refuse(reply);
  Post(COMMPOOL_MESSAGE(Cancel, cancel, .request_id = id).base);
}

// Gives back a hold that came after its caller had given up.
void Channel::Refuse(const Reply& reply) {
  if (reply.message->result_case != COMMPOOL__V1__SESSION_REPLY__RESULT_GRANT) return;
  auto returns = ToProto({{{LeaseId{reply.message->grant->lease_id}, /*unclean=*/false}}});
  Commpool__V1__ReleaseSlabs release = COMMPOOL__V1__RELEASE_SLABS__INIT;
  returns.LendTo(release.slabs, release.n_slabs);
  Post(release.base);
}

// Sends a request whose reply nobody waits for.
void Channel::Post(const Request& request) {
  try {
    Send(++last_id_, request, -1, {.silence = {}});
  } catch (const ConnectionLost&) {  // NOLINT(bugprone-empty-catch): which has the same effect.
  }
}

void Channel::Lose(std::string_view why) {
  Shut();
  throw ConnectionLost(Code::kUnavailable, "lost the connection to commpoold at ", path_, ": ",
                       why);
}

}  // namespace commpool::client
