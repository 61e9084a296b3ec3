// The simulated CUDA runtime, which torch loads in place of its own. It is a thin layer over the
// simulated driver, and the two libraries' result codes have the same numbers.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>

namespace commpool::sim {

inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Keeps a failure for cudaGetLastError.
cudaError_t Remember(int result);

// Initialises the driver, and then makes the driver call `call`.
cudaError_t WithDriver(const std::function<CUresult()>& call);

// The same with a context, which is device 0's on a thread that has chosen none.
cudaError_t WithContext(const std::function<CUresult()>& call);

}  // namespace commpool::sim
