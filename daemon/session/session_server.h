// Serves DIR/public/client.sock.
#pragma once

#include <memory>

#include "common/posix.h"
#include "daemon/base/event_loop.h"
#include "daemon/engine/engine.h"
#include "daemon/session/session_registry.h"

namespace commpool::daemon {

// Runs on the loop. Destroy it only after the loop has stopped.
class SessionServer {
 public:
  SessionServer(EventLoop& loop, Engine& engine, SessionRegistry& registry, Fd listener);
  ~SessionServer();

  // Accepts clients from this one instead. Those that are connected stay so.
  void Replace(Fd listener);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace commpool::daemon
