// The process at the other end of a session socket, as the kernel tells it.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "common/posix.h"
#include "daemon/event_loop.h"

namespace commpool::daemon {

// End of file says little about a process: a forked child keeps the socket open after its death,
// and a process that closes the socket keeps its mappings. So the process itself is watched.
class Peer {
 public:
  // Makes the kernel attach the sender to the packets of the sockets that `listener` accepts.
  static void Prepare(int listener);

  // Calls `on_death` when the process has ended; that may destroy the Peer. Throws kNotFound if the
  // process is already gone. REQUIRES: `socket` is readable, and nothing has been read from it.
  Peer(EventLoop& loop, int socket, Task on_death);

  // 0 if the process is outside the daemon's PID namespace.
  pid_t pid() const { return pid_; }
  const std::string& tenant() const { return tenant_; }

  // False if the kernel gives no way to see the process die, so `on_death` is never called.
  bool watched() const { return pidfd_watch_ || poll_; }

 private:
  pid_t pid_ = 0;
  std::string tenant_;
  Fd pidfd_;
  std::optional<Watch> pidfd_watch_;
  std::optional<Ticker> poll_;  // Where there are no pidfds.
};

}  // namespace commpool::daemon
