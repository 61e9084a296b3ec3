// The ranks of one torchrun job, which meet through a file that they all map.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/posix.h"

namespace commpool::turns {

// Each rank locks one byte of the file. That shows the others when it has ended, and shows its own
// children, which inherit its environment, that they are not ranks. A process that is not a rank is
// a job of one. Not thread-safe, except for Start().
class Ranks {
 public:
  // Ends the process if the job has ranks on other nodes.
  Ranks();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // No rank touches CUDA or the daemon until one of them needs GPU memory.
  void Start();
  bool started() const;

  bool AnyHasEnded() const;

  // An all-gather of at most 256 bytes. It waits for as long as every rank lives. Returns false if
  // one has ended, or this process is exiting.
  bool Exchange(const void* mine, std::size_t size, void* all);

 private:
  struct Shared;

  int rank_ = 0;
  int size_ = 1;
  Fd file_;
  Shared* shared_ = nullptr;  // Mapped until the process ends.
  std::uint64_t round_ = 0;
};

}  // namespace commpool::turns
