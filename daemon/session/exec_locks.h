// Tells whether a process still has the address space in which it mapped its slabs.
#pragma once

#include <filesystem>
#include <optional>

#include "daemon/ledger/lease.h"

namespace commpool::daemon {

// An `exec` frees a process's memory and closes its socket, but so far as a pidfd shows it lives
// on. Nor does the socket tell, since a process may close that and keep its slabs. So a client
// holds a file lock through a mapping alone, which nothing but an `exec` or its death takes away.
class ExecLocks {
 public:
  // With no file, no process has a lock.
  explicit ExecLocks(std::filesystem::path file = {}) : file_(std::move(file)) {}

  // The lock at `offset`, or none if that byte is not locked.
  ExecLock Find(std::uint64_t offset) const;

  // Memory is never taken on a guess, so this is false if it cannot be told now.
  bool IsReleased(ExecLock lock) const;

 private:
  struct Byte {
    std::uint64_t inode;
    bool locked;
  };

  std::optional<Byte> Look(std::uint64_t offset) const;

  std::filesystem::path file_;
};

}  // namespace commpool::daemon
