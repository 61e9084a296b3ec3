#include "daemon/session/peer.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <cstring>
#include <iterator>
#include <sstream>
#include <vector>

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
  ucred peer{};
  socklen_t size = sizeof peer;
  CheckErrno(::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size),
             "cannot read SO_PEERCRED");
  // A sandboxed kernel may answer with the caller's own. The daemon is never its own client.
  if (peer.pid == ::getpid()) peer = PeekAtSender(socket).value_or(ucred{0, peer.uid, peer.gid});
  PassCredentials(socket, 0);  // They would take the place of an attached fd.
  return peer;
}

Failure Gone(pid_t pid) { return Failure(Code::kNotFound, "pid ", pid, " has already ended"); }

// No fd where the kernel, or a seccomp filter, has no pidfds.
Fd OpenPidfd(int socket, pid_t pid) {
  int fd = -1;
  socklen_t size = sizeof fd;
  if (::getsockopt(socket, SOL_SOCKET, kPeerPidfd, &fd, &size) == 0) return Fd(fd);
  if (errno != ESRCH && errno != EMFILE && pid != 0) {
    fd = static_cast<int>(::syscall(SYS_pidfd_open, pid, 0));
    if (fd >= 0) return Fd(fd);
  }
  if (errno == ESRCH) throw Gone(pid);
  if (errno == EMFILE) throw ErrnoFailure(errno, "cannot watch pid ", pid);
  return {};
}

// When the process started, which tells it from a later one with its pid. Nullopt once it has
// ended. Throws if that cannot be told now.
std::optional<std::string> StartTime(pid_t pid) {
  const Fd file(::open(Cat("/proc/", pid, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 2048> buffer{};
  const ssize_t size = file ? ::read(file.get(), buffer.data(), buffer.size()) : -1;
  if (size == 0 || (size < 0 && (errno == ENOENT || errno == ESRCH))) return std::nullopt;
  const std::string text(buffer.data(), CheckErrno(size, "cannot read the state of pid ", pid));

  // The second field is the program's name in parentheses, and can hold anything.
  std::istringstream rest(text.substr(text.rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>{rest}, {});
  constexpr std::size_t kState = 0, kThreads = 17, kStartTime = 19;
  if (fields.size() <= kStartTime) throw Failure(Code::kInternal, "cannot parse /proc/PID/stat");
  // A main thread that has exited shows as a zombie while the others run.
  const bool last_thread = fields[kThreads] == "0" || fields[kThreads] == "1";
  if (fields[kState] == "X" || (fields[kState] == "Z" && last_thread)) return std::nullopt;
  return fields[kStartTime];
}

bool HasEnded(pid_t pid, const std::string& start_time) {
  try {
    return StartTime(pid) != start_time;
  } catch (const Failure&) {
    return false;  // Memory is never taken on a guess. The next poll may know.
  }
}

}  // namespace

void Peer::Prepare(int listener) { PassCredentials(listener, 1); }

Peer::Peer(EventLoop& loop, int socket, Task on_death) {
  const ucred credentials = Credentials(socket);
  pid_ = credentials.pid;
  tenant_ = TenantOfProcess(credentials.uid, pid_);
  pidfd_ = OpenPidfd(socket, pid_);
  if (pidfd_) {
    // Had it ended before now, the cgroup above might be that of a later process with its pid.
    pollfd ended{.fd = pidfd_.get(), .events = POLLIN};
    if (::poll(&ended, 1, 0) > 0) throw Gone(pid_);
    pidfd_watch_.emplace(loop, pidfd_.get(), std::move(on_death));
  } else if (pid_ != 0) {
    const std::optional<std::string> start_time = StartTime(pid_);
    if (!start_time) throw Gone(pid_);
    poll_.emplace(loop, kPollPeriod, [pid = pid_, start_time, on_death = std::move(on_death)] {
      if (HasEnded(pid, *start_time)) on_death();
    });
  }
}

}  // namespace commpool::daemon
