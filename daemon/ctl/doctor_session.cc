#include "daemon/ctl/doctor_session.h"

#include <fcntl.h>
#include <poll.h>

#include <vector>

#include "common/packet_socket.h"
#include "daemon/base/units.h"

namespace commpool::daemon::ctl {
namespace {

constexpr std::chrono::milliseconds kAnswerTimeout(5000);

Fd ConnectSocket(const std::filesystem::path& path) {
  Fd socket = NewPacketSocket();
  const int error = Connect(socket.get(), path);
  if (error == 0) return socket;
  if (error == ENOENT) throw Failure(Code::kNotFound, path.native(), " does not exist");
  if (error == ECONNREFUSED)
    throw Failure(Code::kUnavailable, "nothing listens on ", path.native());
  if (error == EAGAIN) throw Failure(Code::kTimeout, "the daemon is not accepting connections");
  throw ErrnoFailure(error, "cannot connect to ", path.native());
}

}  // namespace

TrialSession::TrialSession(const std::filesystem::path& socket) : socket_(ConnectSocket(socket)) {
  const ucred peer = PeerOf(socket_.get());
  // A sandboxed kernel may answer with the caller's own.
  daemon_pid_ = peer.pid == ::getpid() ? 0 : peer.pid;

  v1::SessionRequest request;
  request.mutable_hello()->set_protocol_version(kProtocolVersion);
  welcome_ = Call(request).welcome();
}

TrialSession::~TrialSession() {
  v1::SessionRequest request;
  request.mutable_goodbye();
  Quietly([&] { Call(request); });  // The session holds nothing.
}

void TrialSession::OpenPool(const std::string& pool) {
  v1::SessionRequest request;
  request.mutable_open_pool()->set_pool(pool);
  const std::string path = Call(request).pool().device_node();
  if (path.empty()) return;
  const Fd node(::open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOCTTY));
  if (!node) {
    throw Failure(Code::kPermissionDenied, ErrnoFailure(errno, "cannot open ", path).what());
  }
  Call(request, node.get());
}

v1::SessionReply TrialSession::Call(const v1::SessionRequest& request, int fd) {
  // Even if this fails, the daemon may have said why before it closed the socket.
  SendPacket(socket_.get(), request.SerializeAsString(), fd);
  pollfd readable{.fd = socket_.get(), .events = POLLIN};
  ::poll(&readable, 1, static_cast<int>(kAnswerTimeout.count()));

  std::vector<char> storage(kMaxPacketBytes);
  Packet packet;
  const Io result = ReceivePacket(socket_.get(), storage, packet);
  if (result == Io::kWouldBlock) {
    throw Failure(Code::kTimeout, "the daemon", daemon_pid_ ? Cat(" (pid ", daemon_pid_, ")") : "",
                  " did not answer in ", FormatDuration(kAnswerTimeout));
  }
  v1::SessionReply reply;
  if (result == Io::kClosed || !reply.ParseFromString(std::string(packet.payload))) {
    throw Failure(Code::kFailedPrecondition, "the daemon closed the session without an answer");
  }
  if (reply.has_error()) {
    throw Failure(Code::kFailedPrecondition, reply.error().message())
        .WithAdvice(reply.error().advice());
  }
  return reply;
}

}  // namespace commpool::daemon::ctl
