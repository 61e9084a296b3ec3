// A session on client.sock, opened as a trainer would open it. It leases nothing.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>

#include "common/posix.h"
#include "commpool/v1/session.pb.h"

namespace commpool::daemon::ctl {

class TrialSession {
 public:
  // Throws kNotFound if there is no socket, kUnavailable if nothing listens on it,
  // kPermissionDenied, kTimeout if the daemon is silent, and kFailedPrecondition if it refuses.
  explicit TrialSession(const std::filesystem::path& socket);
  TrialSession(const TrialSession&) = delete;
  ~TrialSession();

  const v1::Welcome& welcome() const { return welcome_; }

  // In this process's PID namespace, or 0 if the daemon cannot be seen from it.
  pid_t daemon_pid() const { return daemon_pid_; }

  // Shows the daemon the pool's device, as a trainer must. Throws kPermissionDenied if this process
  // cannot open it, and kFailedPrecondition if the daemon refuses.
  void OpenPool(const std::string& pool);

 private:
  v1::SessionReply Call(const v1::SessionRequest& request, int fd = -1);

  Fd socket_;
  pid_t daemon_pid_ = 0;
  v1::Welcome welcome_;
};

}  // namespace commpool::daemon::ctl
