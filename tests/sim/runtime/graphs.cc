// The runtime's captures and graphs.
#include <memory>

#include "tests/sim/driver/capture.h"
#include "tests/sim/driver/core.h"
#include "tests/sim/runtime/runtime.h"

namespace commpool::sim {
namespace {

// Its creator's reference. Graphs have copies.
using UserObject = std::shared_ptr<void>;

}  // namespace

extern "C" {

CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                   const CUgraphNode**, size_t*);

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return WithDriver([&] {
    auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
    const CUresult result = cuThreadExchangeStreamCaptureMode(&exchanged);
    *mode = static_cast<cudaStreamCaptureMode>(exchanged);
    return result;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return WithContext(
      [&] { return cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return WithContext([&] { return cuStreamEndCapture(stream, pGraph); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* id_out, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t** dependencies_out,
                                     const cudaGraphEdgeData** edgeData_out,
                                     size_t* numDependencies_out) {
  return WithContext([&] {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    const CUresult result = cuStreamGetCaptureInfo_v2(stream, &status, &id, graph_out,
                                                      dependencies_out, numDependencies_out);
    *captureStatus_out = static_cast<cudaStreamCaptureStatus>(status);
    if (id_out != nullptr) *id_out = id;
    if (edgeData_out != nullptr) *edgeData_out = nullptr;
    return result;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return cudaStreamGetCaptureInfo(stream, pCaptureStatus, nullptr, nullptr, nullptr, nullptr,
                                  nullptr);
}

// It only counts them.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* numNodes) {
  if (nodes != nullptr) return Remember(NotSimulated(__func__, cudaErrorNotSupported));
  return Remember(EnterCuda(__func__, [&] { *numNodes = GraphOf(graph).nodes.size(); }));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return Remember(cuGraphInstantiateWithFlags(pGraphExec, graph, flags));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(pGraphExec, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return WithContext([&] { return cuGraphLaunch(graphExec, stream); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return Remember(cuGraphExecDestroy(graphExec));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Remember(cuGraphDestroy(graph)); }

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object_out, void* ptr, cudaHostFn_t destroy,
                                 unsigned int initialRefcount, unsigned int /*flags*/) {
  if (initialRefcount != 1) return Remember(NotSimulated(__func__, cudaErrorNotSupported));
  *object_out = reinterpret_cast<cudaUserObject_t>(new UserObject(ptr, destroy));
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned int /*count*/) {
  delete reinterpret_cast<UserObject*>(object);
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned int count, unsigned int flags) {
  const CUresult result = EnterCuda(__func__, [&] {
    GraphOf(graph).user_objects.push_back(*reinterpret_cast<UserObject*>(object));
  });
  if (result == CUDA_SUCCESS && flags == cudaGraphUserObjectMove) {
    cudaUserObjectRelease(object, count);
  }
  return Remember(result);
}

}  // extern "C"
}  // namespace commpool::sim
