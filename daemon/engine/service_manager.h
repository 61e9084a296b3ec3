// What the daemon tells systemd. Without it, every call here does nothing.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "common/posix.h"
#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// Sends a message of sd_notify(3), such as "READY=1".
void Notify(const std::string& state);

// The start or a reload is over. `systemctl status` shows `status`.
void NotifyReady(std::string_view status);
void NotifyReloading();

// How often to send "WATCHDOG=1", if at all.
std::optional<Duration> WatchdogPeriod();

// Copies of slabs' fds that systemd keeps, and passes to the next daemon. They are what lets a
// published buffer that no process has open outlast a restart.
class FdStore {
 public:
  // Takes the fds that were passed. Construct it before any other fd is opened.
  FdStore();

  bool available() const { return available_; }

  // Each stays in the store until it is dropped.
  std::map<LeaseId, Fd> TakePassed() { return std::move(passed_); }

  // Both do nothing the second time.
  void Keep(LeaseId lease, int fd);
  void Drop(LeaseId lease);

 private:
  bool available_;
  std::map<LeaseId, Fd> passed_;
  std::set<LeaseId> kept_;
};

}  // namespace commpool::daemon
