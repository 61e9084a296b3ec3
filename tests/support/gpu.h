// Owners of what a test needs on a GPU, simulated or real. The driver is loaded at run time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/cuda_driver.h"
#include "common/cuda_memory.h"

namespace commpool::testing {

// The driver calls that only tests make.
struct MoreCudaCalls {
  void* library = Cuda().library;

  COMMPOOL_BIND(cuCtxSynchronize);
  COMMPOOL_BIND(cuDevicePrimaryCtxGetState);
  COMMPOOL_BIND(cuGraphDestroy);
  COMMPOOL_BIND(cuLaunchHostFunc);
  COMMPOOL_BIND(cuMemcpyDtoDAsync);
  COMMPOOL_BIND(cuMemGetInfo);
  COMMPOOL_BIND(cuStreamBeginCapture);
  COMMPOOL_BIND(cuStreamEndCapture);
};

const MoreCudaCalls& MoreCuda();

int GpuCount();

inline CUdeviceptr Address(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

// A reference to a device's primary context. It is current only inside a Scope, so that code under
// test cannot lean on the test's.
class Context {
 public:
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    ~Scope();
  };

  explicit Context(int ordinal);
  Context(const Context&) = delete;
  ~Context();

  const Gpu& gpu() const { return gpu_; }

 private:
  Gpu gpu_;
  CUcontext handle_ = nullptr;
};

// A non-blocking stream. Only Read() and Synchronize() wait.
class Stream {
 public:
  explicit Stream(const Context& context);
  Stream(const Stream&) = delete;
  ~Stream();

  CUstream get() const { return handle_; }

  void Fill(void* to, std::size_t size, std::uint8_t value) const;
  void Copy(void* to, const void* from, std::size_t size) const;
  void Synchronize() const;

  template <typename T>
  void Write(void* to, const std::vector<T>& values) const {
    WriteBytes(to, std::as_bytes(std::span(values)));
  }

  template <typename T = std::uint8_t>
  std::vector<T> Read(const void* from, std::size_t count) const {
    std::vector<T> values(count);
    ReadBytes(std::as_writable_bytes(std::span(values)), from);
    return values;
  }

 private:
  void WriteBytes(void* to, std::span<const std::byte> bytes) const;
  void ReadBytes(std::span<std::byte> bytes, const void* from) const;

  const Context& context_;
  CUstream handle_ = nullptr;
};

// A whole allocation, mapped for one device.
class DeviceMapping {
 public:
  DeviceMapping(const Gpu& gpu, const GpuAllocation& allocation, std::size_t size,
                CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  // Of a new allocation.
  DeviceMapping(const Gpu& gpu, std::size_t size)
      : DeviceMapping(gpu, GpuAllocation::Create(gpu, size), size) {}
  DeviceMapping(const DeviceMapping&) = delete;
  ~DeviceMapping();

  std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }
  std::size_t size() const { return size_; }

 private:
  CUdeviceptr address_ = 0;
  std::size_t size_;
};

}  // namespace commpool::testing
