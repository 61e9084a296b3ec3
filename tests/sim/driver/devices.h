// The devices that this process sees, and their primary contexts.
#pragma once

#include <cuda.h>

#include <functional>
#include <optional>
#include <string_view>

namespace commpool::sim {

// Enter() for a driver call, which needs cuInit to have been called in this very process.
CUresult EnterCuda(std::string_view function, const std::function<void()>& body) noexcept;

int GpuOf(CUdevice device);
CUdevice DeviceOf(int gpu);  // -1 if this process does not see the card.

// The card of this thread's context. It is a violation to have none.
int CurrentGpu();

// As the CUDA runtime does: makes a device's primary context current, and keeps it for good. With
// no device it leaves a current context alone, and otherwise takes device 0.
void UseDevice(std::optional<CUdevice> device = std::nullopt);

// One reference to a card's primary context, for as long as a communicator lives.
void RetainContext(int gpu);
void ReleaseContext(int gpu);

// Marks its owner as something that would die with the card's context.
class ContextResident {
 public:
  explicit ContextResident(int gpu);
  ContextResident(const ContextResident&) = delete;
  ~ContextResident();

  int gpu() const { return gpu_; }

 private:
  int gpu_;
};

}  // namespace commpool::sim
