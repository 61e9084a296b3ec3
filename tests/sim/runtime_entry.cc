// What the CUDA runtime sees. It reaches the driver through cuGetProcAddress alone, and needs far
// more than is simulated, so it is told that there is no GPU. PyTorch then carries on without one.
#include <cuda.h>

#include <string_view>

namespace {

CUresult NoDevice() { return CUDA_ERROR_NO_DEVICE; }

}  // namespace

CUresult cuGetProcAddress(const char* symbol, void** pfn, int /*cudaVersion*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* symbolStatus) {
  const std::string_view name = symbol;
  *pfn = name == "cuGetProcAddress"     ? reinterpret_cast<void*>(&cuGetProcAddress)
         : name == "cuDriverGetVersion" ? reinterpret_cast<void*>(&cuDriverGetVersion)
                                        : reinterpret_cast<void*>(&NoDevice);
  if (symbolStatus != nullptr) *symbolStatus = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}
