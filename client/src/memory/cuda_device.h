// One GPU as a trainer sees it.
#pragma once

#include <cstddef>
#include <vector>

#include "common/cuda_memory.h"

namespace commpool::client {

// Lets this thread map memory and query events while another captures a graph.
class RelaxedCapture {
 public:
  // Without a GPU it does nothing, and needs no driver.
  explicit RelaxedCapture(bool has_gpu = true);
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  const bool has_gpu_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Holds the device's primary context, the one that the CUDA runtime and PyTorch use.
class CudaDevice {
 public:
  // Makes the context current on this thread, and restores the one before.
  class Scope {
   public:
    explicit Scope(const CudaDevice& device);
    Scope(const Scope&) = delete;
    ~Scope();
  };

  explicit CudaDevice(int ordinal);
  CudaDevice(const CudaDevice&) = delete;
  ~CudaDevice();

  const Gpu& gpu() const { return gpu_; }
  int ordinal() const { return ordinal_; }
  // Itself and its peers. All get access to its memory, as ncclMemAlloc grants it: NCCL and torch
  // reach another GPU of the same process by plain pointers.
  const std::vector<CUdevice>& reached_from() const { return reached_from_; }

  // Waits for all the work that this process has queued on it.
  void Synchronize() const;

  // Whether the memory at this address passes the re-export probe.
  bool CanExport(std::byte* mapped) const;

 private:
  int ordinal_;
  Gpu gpu_;
  std::vector<CUdevice> reached_from_;
  CUcontext context_ = nullptr;
};

}  // namespace commpool::client
