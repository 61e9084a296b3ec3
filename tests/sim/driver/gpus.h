// The two simulated cards, which all processes with one COMMPOOL_SIM_MACHINE share. A `gpu` is a
// card's index, whatever ordinal CUDA_VISIBLE_DEVICES gives it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <string>

#include "common/posix.h"

namespace commpool::sim {

inline constexpr int kGpus = 2;
inline constexpr std::size_t kGranularity = 2 << 20;
// An allocation is a memfd: one page that describes it, then its bytes.
inline constexpr std::size_t kHeaderBytes = 4096;

// "GPU-5130000N-0000-4000-8000-00000000000N".
std::string UuidText(int gpu);
CUuuid Uuid(int gpu);

// COMMPOOL_SIM_GPU_BYTES, or 16 GiB.
std::size_t TotalBytes();

// The size of the card's allocations that some process still has an fd of.
std::size_t UsedBytes(int gpu);

// Makes the memfd of a new allocation, or refuses it if the card has no room.
Fd NewMemory(int gpu, std::size_t size);

}  // namespace commpool::sim
