#include "daemon/session/peer.h"

#include <poll.h>
#include <sys/syscall.h>

#include <cstring>

#include "common/packet_socket.h"
#include "daemon/base/process_info.h"
#include "daemon/session/tenant.h"

namespace commpool::daemon {
namespace {

constexpr int kPeerPidfd = 77;  // SO_PEERPIDFD, from Linux 6.5.
constexpr std::chrono::milliseconds kPollPeriod(25);

void PassCredentials(int socket, int on) {
  CheckErrno(::setsockopt(socket, SOL_SOCKET, SO_PASSCRED, &on, sizeof on),
             "cannot set SO_PASSCRED");
}

// The sender of the next packet, which stays unread.
std::optional<ucred> PeekAtSender(int socket) {
  PassCredentials(socket, 1);
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(ucred))] = {};
  msghdr message{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  if (::recvmsg(socket, &message, MSG_PEEK | MSG_DONTWAIT) <= 0) return std::nullopt;
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header == nullptr || header->cmsg_type != SCM_CREDENTIALS) return std::nullopt;
  ucred sender{};
  std::memcpy(&sender, CMSG_DATA(header), sizeof sender);
  return sender;
}

ucred Credentials(int socket) {
  ucred peer = PeerOf(socket);
  // A sandboxed kernel may answer with the caller's own. The daemon is never its own client.
  if (peer.pid == ::getpid()) peer = PeekAtSender(socket).value_or(ucred{0, peer.uid, peer.gid});
  PassCredentials(socket, 0);  // They would take the place of an attached fd.
  return peer;
}

Failure Gone(pid_t pid) { return Failure(Code::kNotFound, "pid ", pid, " has already ended"); }

// After a call for a pidfd has failed: throws, unless the kernel or a seccomp filter has none.
Fd NoPidfd(pid_t pid) {
  if (errno == ESRCH) throw Gone(pid);
  if (errno == EMFILE || errno == ENFILE || errno == ENOMEM) {
    throw ErrnoFailure(errno, "cannot watch pid ", pid);
  }
  return {};
}

Fd OpenPidfd(pid_t pid) {
  Fd pidfd(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  return pidfd ? std::move(pidfd) : NoPidfd(pid);
}

Fd OpenPidfd(int socket, pid_t pid) {
  int fd = -1;
  socklen_t size = sizeof fd;
  if (::getsockopt(socket, SOL_SOCKET, kPeerPidfd, &fd, &size) == 0) return Fd(fd);
  return errno == ENOPROTOOPT && pid != 0 ? OpenPidfd(pid) : NoPidfd(pid);
}

bool HasEnded(const Fd& pidfd) {
  pollfd ended{.fd = pidfd.get(), .events = POLLIN};
  return CheckErrno(::poll(&ended, 1, 0), "cannot poll a pidfd") > 0;
}

// Memory is never taken on a guess, so this is false if it cannot be told now.
bool HasEnded(const Process& process) {
  try {
    return StartTime(process.pid) != process.start_time;
  } catch (const Failure&) {
    return false;
  }
}

}  // namespace

void Peer::Prepare(int listener) { PassCredentials(listener, 1); }

Peer Peer::Of(int socket) {
  const ucred credentials = Credentials(socket);
  const pid_t pid = credentials.pid;
  Peer peer{{pid, TenantOfProcess(credentials.uid, pid)}, OpenPidfd(socket, pid)};
  const std::optional<std::uint64_t> start_time = pid != 0 ? StartTime(pid) : std::nullopt;
  // Had it ended before now, what /proc said might be of a later process with its pid.
  if (peer.pidfd ? HasEnded(peer.pidfd) : pid != 0 && !start_time) throw Gone(pid);
  peer.process.start_time = start_time.value_or(0);
  return peer;
}

std::optional<Peer> Peer::Find(const Process& process) {
  Peer peer{process};
  try {
    peer.pidfd = OpenPidfd(process.pid);
  } catch (const Failure& failure) {
    if (failure.code() == Code::kNotFound) return std::nullopt;
  }
  // After the pidfd is open, so that it is known to be of this very process.
  if (process.start_time != 0 && HasEnded(process)) return std::nullopt;
  return peer;
}

DeathWatch::DeathWatch(EventLoop& loop, Peer peer, Task on_death) : pidfd_(std::move(peer.pidfd)) {
  if (pidfd_) {
    watch_.emplace(loop, pidfd_.get(), std::move(on_death));
  } else if (peer.process.pid != 0) {
    poll_.emplace(loop, kPollPeriod, [process = peer.process, on_death = std::move(on_death)] {
      if (HasEnded(process)) on_death();
    });
  }
}

}  // namespace commpool::daemon
