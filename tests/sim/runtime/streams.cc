// The runtime's streams and events.
#include "tests/sim/driver/streams.h"

#include "tests/sim/runtime/runtime.h"

namespace commpool::sim {

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  if (leastPriority != nullptr) *leastPriority = 0;
  if (greatestPriority != nullptr) *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned int flags, int priority) {
  return WithContext([&] {
    if (const CUresult result = cuStreamCreate(pStream, flags)) return result;
    return EnterCuda("the runtime", [&] { StreamOf(*pStream).priority = priority; });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int* priority) {
  return WithContext(
      [&] { return EnterCuda("the runtime", [&] { *priority = StreamOf(hStream).priority; }); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Remember(cuStreamDestroy(stream)); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return WithContext([&] { return cuStreamQuery(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return WithContext([&] { return cuStreamSynchronize(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  return WithContext([&] { return cuStreamWaitEvent(stream, event, flags); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  return WithContext([&] { return cuLaunchHostFunc(stream, fn, userData); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return WithContext([&] { return cuEventCreate(event, flags); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return Remember(cuEventDestroy(event)); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned int flags) {
  return WithContext([&] { return cuEventRecordWithFlags(event, stream, flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return Remember(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return Remember(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return Remember(cuEventElapsedTime(ms, start, end));
}

}  // extern "C"
}  // namespace commpool::sim
