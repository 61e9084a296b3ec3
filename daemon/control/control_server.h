// Serves DIR/control.sock: commpool.v1.Allocator, health and reflection.
#pragma once

#include <filesystem>
#include <memory>

#include "daemon/base/event_loop.h"
#include "daemon/engine/engine.h"

namespace commpool::daemon {

// gRPC's threads only hand calls to the loop. Use it on the loop's thread.
class ControlServer {
 public:
  // Only the daemon's own user, and root, can open the socket: gRPC does not tell who is calling.
  ControlServer(EventLoop& loop, Engine& engine, const std::filesystem::path& socket);
  ~ControlServer();

  // Ends every call and stream. They end on the loop, so this runs it until they have. Call it
  // before the destructor.
  // REQUIRES: the loop is not running, and nothing else will stop it.
  void Shutdown();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace commpool::daemon
