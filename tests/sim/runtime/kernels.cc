// What nvcc's generated code calls. No device code runs here, so launching any is a violation. The
// exception is the kernel of torch.cuda._sleep, which takes a nanosecond of virtual time a cycle.
#include <map>
#include <mutex>
#include <string_view>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/kernel.h"
#include "tests/sim/driver/streams.h"
#include "tests/sim/runtime/runtime.h"

namespace commpool::sim {
namespace {

// Filled as libraries load, which must not start the driver: the process may yet fork.
struct KernelNames {
  std::mutex mutex;
  std::map<const void*, std::string_view> by_function;
};

struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared = 0;
  cudaStream_t stream = nullptr;
};

thread_local Configuration configuration;

cudaError_t LaunchDeviceCode(const void* function, void** arguments, cudaStream_t stream) {
  std::unique_lock lock(Immortal<KernelNames>().mutex);
  const std::string_view name = Immortal<KernelNames>().by_function[function];
  lock.unlock();
  const auto submit = [&] {
    return EnterCuda("cudaLaunchKernel", [&] {
      Require(name.find("spin_kernel") != std::string_view::npos, CUDA_ERROR_NOT_SUPPORTED,
              "device code cannot run here: ", name.substr(0, 200));
      const auto cycles = static_cast<double>(*static_cast<std::int64_t*>(arguments[0]));
      Submit(StreamOf(stream), Work{.seconds = cycles / 1e9});
    });
  };
  return WithContext([&] { return static_cast<CUresult>(AsLaunch(submit)); });
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** /*binary*/, const char* function, char* /*device_function*/,
                            const char* name) {
  const std::lock_guard lock(Immortal<KernelNames>().mutex);
  Immortal<KernelNames>().by_function[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                               size_t /*shared*/, cudaStream_t stream) {
  return LaunchDeviceCode(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* func, dim3 /*gridDim*/, dim3 /*blockDim*/, void** args,
                             size_t /*sharedMem*/, cudaStream_t stream) {
  return LaunchDeviceCode(func, args, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
  return LaunchDeviceCode(func, args, config->stream);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
}  // namespace commpool::sim
