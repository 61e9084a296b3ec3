// Reads the config file again, and gives it to the running daemon.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <thread>

#include "daemon/config/config.h"
#include "daemon/config/source.h"
#include "daemon/engine/engine.h"

namespace commpool::daemon {

struct ReloadHealth {
  std::uint64_t successes = 0;
  std::uint64_t failures = 0;
  bool last_failed = false;
  bool restart_needed = false;  // The file changes a key that is read only at the start.
  std::chrono::system_clock::time_point loaded = std::chrono::system_clock::now();
};

// Use it only on the loop. The file is read on another thread, since its file system may hang.
class Reloader {
 public:
  // `config` is what the daemon started with, and `fds` its limit on open files.
  Reloader(EventLoop& loop, Engine& engine, ConfigSource source, Config config, int fds);

  // Returns at once. The outcome goes to the log, to systemd and to health(). A file that is wrong
  // changes nothing.
  void Reload();

  const ReloadHealth& health() const { return health_; }

 private:
  Config Read() const;
  void Apply(const Config& config);
  void Keep(const std::string& why);
  void Finish(const std::string& status);

  EventLoop& loop_;
  Engine& engine_;
  const ConfigSource source_;
  const Config first_;
  const int fds_;
  ReloadHealth health_;
  bool again_ = false;  // The file may have changed since the reader began.
  std::jthread reader_;
};

}  // namespace commpool::daemon
