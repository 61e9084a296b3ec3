// Tells the daemon that this process is ending well, so that its end is not logged as a death.
#pragma once

#include <string>

#include "client/src/base/process.h"

namespace commpool::client {

// While one exists, `packet` is sent on `socket` if the process exits with status 0.
class ExitNotice {
 public:
  ExitNotice(int socket, std::string packet);
  ExitNotice(const ExitNotice&) = delete;
  ~ExitNotice();

  // Sends each of this process's notices now. It waits for nothing.
  static void SendAll() noexcept;

 private:
  const int socket_;
  const std::string packet_;
  const ForkGuard fork_;
};

}  // namespace commpool::client
