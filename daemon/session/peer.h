// The process behind a session, as the kernel tells it.
#pragma once

#include <sys/types.h>

#include <optional>

#include "common/posix.h"
#include "daemon/base/event_loop.h"
#include "daemon/ledger/lease.h"

namespace commpool::daemon {

struct Peer {
  // Makes the kernel attach the sender to the packets of the sockets that `listener` accepts.
  static void Prepare(int listener);

  // Throws kNotFound if the process is already gone.
  // REQUIRES: `socket` is readable, and nothing has been read from it.
  static Peer Of(int socket);

  // A process that an earlier daemon knew. Nullopt if it has ended, even if another has its pid.
  static std::optional<Peer> Find(const Process& process);

  Process process;
  Fd pidfd;  // None where the kernel, or a seccomp filter, has no pidfds.
};

// End of file says little about a process: a forked child keeps the socket open after its death,
// and a process that closes the socket keeps its mappings. So the process itself is watched.
class DeathWatch {
 public:
  // Calls `on_death` when the process has ended; that may destroy the DeathWatch.
  DeathWatch(EventLoop& loop, Peer peer, Task on_death);

  // False if the kernel gives no way to see the process die, so `on_death` is never called.
  bool sees() const { return watch_ || poll_; }

 private:
  Fd pidfd_;
  std::optional<Watch> watch_;
  std::optional<Ticker> poll_;  // Where there are no pidfds.
};

}  // namespace commpool::daemon
