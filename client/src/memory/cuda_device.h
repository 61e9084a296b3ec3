// One GPU as a trainer sees it.
#pragma once

#include <memory>

#include "client/src/memory/mapping.h"
#include "common/cuda_memory.h"

namespace commpool::client {

// Lets this thread map memory and query events while another captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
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

  // Maps the whole allocation, for this GPU and the peers that can reach it.
  std::unique_ptr<Mapping> Map(const GpuAllocation& allocation, Bytes size,
                               Access access = Access::kWrite) const;

  // Whether the memory behind `mapping` passes the re-export probe.
  bool CanExport(const Mapping& mapping) const;

 private:
  int ordinal_;
  Gpu gpu_;
  CUcontext context_ = nullptr;
};

}  // namespace commpool::client
