// Copy-on-write for a mapping that is pinned.
#pragma once

#include <csignal>
#include <functional>

#include "common/bytes.h"

namespace commpool::client {

// Only a shared mapping can be pinned without a copy, so a reader's is read-only. But torch has no
// read-only tensors. This catches the first write, puts a private mapping of the same file in its
// place, and lets the write go on. Any other SIGSEGV goes to the handler that was there before.
class WriteTrap {
 public:
  // `unpin` runs first, on a thread of its own. If it throws, the write is a fault after all.
  WriteTrap(std::byte* data, Bytes size, int fd, std::function<void()> unpin);
  WriteTrap(const WriteTrap&) = delete;
  ~WriteTrap();

 private:
  static void OnFault(int signal, siginfo_t* fault, void* context);
  bool Spring();

  std::byte* const data_;
  const Bytes size_;
  const std::function<void()> unpin_;
  void* private_;  // Null once it is in place.
};

}  // namespace commpool::client
