// Host code that stands in for a kernel or a copy.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace commpool::sim {

struct Operand {
  const void* address;
  std::size_t size;
  bool written = false;
};

// It is given the host's view of each operand. An exception from it is a violation.
using Kernel = std::function<void(std::span<std::byte* const>)>;

// Queues `kernel`, as a launch through the CUDA runtime would. It takes the lock itself. Like a
// real kernel, it holds only addresses, and keeps no memory alive.
CUresult LaunchKernel(CUstream stream, std::vector<Operand> operands, Kernel kernel);

// Runs `submit` inside a cuLaunchKernel that was looked up as the real runtime and NCCL look it up,
// so that a preloaded library sees the call. REQUIRES: this thread does not have the lock.
int AsLaunch(const std::function<int()>& submit);

}  // namespace commpool::sim
