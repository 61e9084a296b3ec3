// All of the daemon but its gRPC server, inside the test's process.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <shared_mutex>

#include "daemon/base/log.h"
#include "daemon/engine/engine.h"
#include "tests/support/temp_dir.h"

namespace commpool::testing {

// Thread-safe.
class DaemonThread {
 public:
  static constexpr Bytes kLimit = 64 << 20;  // Of each pool.

  explicit DaemonThread(daemon::Duration lease_ttl);
  ~DaemonThread();

  std::string dir() const { return dir_.path(); }

  // Ends the daemon with no word to its clients, and starts another from its record.
  void Restart();

  // Runs `task` on the loop, as the gRPC server's threads do, and waits for it.
  void OnLoop(const std::function<void(daemon::Engine&)>& task);

  // While set, creating a slab blocks, as it does in a driver that hangs.
  void BlockDevices(bool blocked);
  int blocked_calls() const { return gate_.waiting; }

 private:
  struct Gate {
    std::atomic<bool> shut{false};
    std::atomic<int> waiting{0};
  };
  class GatedDevice;
  class Running;

  const daemon::Duration lease_ttl_;
  const TempDir dir_;
  const daemon::Logging logging_{"warning"};
  Gate gate_;
  std::shared_mutex mutex_;
  std::unique_ptr<Running> running_;  // Guarded by mutex_.
};

}  // namespace commpool::testing
