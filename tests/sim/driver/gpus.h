// The two simulated cards, which all processes with one COMMPOOL_SIM_MACHINE share. A `gpu` is a
// card's index, whatever ordinal CUDA_VISIBLE_DEVICES gives it.
#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <cstddef>
#include <map>
#include <string>

#include "common/posix.h"

namespace commpool::sim {

inline constexpr int kGpus = 2;
inline constexpr int kComputeCapability = 9;
inline constexpr std::size_t kGranularity = 2 << 20;
inline constexpr std::size_t kPage = 4096;
// A piece of a card's memory is a memfd: one page that describes it, then its bytes.
inline constexpr std::size_t kHeaderBytes = kPage;

// "GPU-5130000N-0000-4000-8000-00000000000N".
std::string UuidText(int gpu);
CUuuid Uuid(int gpu);

// The driver's own fd of a piece of memory, or none. A forked child does not inherit it, and so
// keeps no memory alive. REQUIRES: the lock, also to destroy one that has an fd.
class MemoryFd {
 public:
  MemoryFd() = default;
  explicit MemoryFd(Fd fd);
  MemoryFd(MemoryFd&&) = default;
  MemoryFd& operator=(MemoryFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~MemoryFd();

  int get() const { return fd_.get(); }

 private:
  Fd fd_;
};

// Refuses if the card is full.
void RequireRoom(int gpu);

// Takes a piece of the card, or refuses if there is no room.
MemoryFd NewMemory(int gpu, std::size_t size);

// The size of the card's pieces that some process still has an fd of.
std::size_t UsedBytes(int gpu);

// The same for each process that has a context or memory on the card. A shared piece counts for the
// process that made it, or for one of the others once that has let go.
std::map<pid_t, std::size_t> UsedBytesByProcess(int gpu);

}  // namespace commpool::sim
