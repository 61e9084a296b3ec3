#include "common/cuda_driver.h"

namespace commpool {
namespace {

std::string ErrorName(const CudaDriver& driver, CUresult result) {
  const char* name = nullptr;
  return driver.cuGetErrorName(result, &name) == CUDA_SUCCESS ? name : Cat("CUDA error ", result);
}

CudaDriver Load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Failure(Code::kNotFound, "no CUDA driver: ", ::dlerror());
  const CudaDriver driver{library};
  const CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_SYSTEM_NOT_READY) {
    throw Failure(Code::kUnavailable, "the GPUs are not ready: cuInit gave ",
                  ErrorName(driver, result), ". Check that the fabric manager has started.");
  }
  if (result != CUDA_SUCCESS) {
    throw Failure(Code::kNotFound, "no usable GPU: cuInit gave ", ErrorName(driver, result));
  }
  return driver;
}

}  // namespace

const CudaDriver& Cuda() {
  static const CudaDriver driver = Load();
  return driver;
}

void CheckCuda(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const bool full = result == CUDA_ERROR_OUT_OF_MEMORY;
  throw Failure(full ? Code::kOutOfMemory : Code::kInternal, call, " failed with ",
                ErrorName(Cuda(), result))
      .SetDeviceFull(full);
}

}  // namespace commpool
