#include "tests/sim/driver/capture.h"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/streams.h"

namespace commpool::sim {

struct Capture {
  CUstreamCaptureMode mode;
  const Stream* origin;
  CUgraph graph = NewHandle<CUgraph>();
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false;
  bool ended = false;
};

namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::map<CUgraph, Graph>& Graphs() { return Immortal<std::map<CUgraph, Graph>>(); }

bool Binds(const Capture& capture) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  }
  return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
         capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

// Whether every node is among `last`, or comes before one that is.
bool AllLeadTo(const Graph& graph, std::set<std::size_t> last) {
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    if (!last.contains(i)) return false;
    last.insert(graph.nodes[i].after.begin(), graph.nodes[i].after.end());
  }
  return true;
}

CUstreamCaptureStatus StatusOf(const Stream& stream) {
  for (const Stream* other : AllStreams()) {
    if (stream.legacy && other->gpu == stream.gpu && other->blocking && other->captured.capture) {
      throw Refusal{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
    }
  }
  if (!stream.captured.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.captured.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                              : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

Graph& GraphOf(CUgraph handle) {
  Require(Graphs().contains(handle), CUDA_ERROR_INVALID_VALUE, "no such graph");
  return Graphs().at(handle);
}

void AddNode(Stream& stream, const Launch& launch) {
  auto& [capture, after] = stream.captured;
  if (capture->invalidated) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  std::vector<Graph::Node>& nodes = GraphOf(capture->graph).nodes;
  nodes.push_back({launch, &stream, std::exchange(after, {nodes.size()})});
}

void JoinCapture(Stream& stream, const CapturePoint& point) {
  Require(!point.capture->ended && !stream.legacy, CUDA_ERROR_CAPTURED_EVENT,
          "the event was recorded during capture");
  if (stream.captured.capture != point.capture) {
    RequireNotCapturing(stream, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream.captured.capture = point.capture;
  stream.captured.after.insert(point.after.begin(), point.after.end());
}

void RequireNoCapture() {
  for (Stream* stream : AllStreams()) {
    if (stream->captured.capture && Binds(*stream->captured.capture)) {
      RequireNotCapturing(*stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
}

void RequireNotCapturing(Stream& stream, CUresult result) {
  if (stream.captured.capture) stream.captured.capture->invalidated = true;
  Require(!stream.captured.capture, result, "not allowed while a stream captures a graph");
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return EnterCuda(__func__, [&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  return EnterCuda(__func__, [&] {
    Stream& stream = StreamOf(hStream);
    Require(!stream.legacy && !stream.captured.capture, CUDA_ERROR_ILLEGAL_STATE,
            "this stream cannot begin a capture");
    stream.captured = {std::make_shared<Capture>(Capture{mode, &stream})};
    Graphs().try_emplace(stream.captured.capture->graph);
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return EnterCuda(__func__, [&] {
    const auto [capture, last] = StreamOf(hStream).captured;
    Require(capture && capture->origin == &StreamOf(hStream), CUDA_ERROR_ILLEGAL_STATE,
            "the stream did not begin a capture");
    capture->ended = true;
    for (Stream* stream : AllStreams()) {
      if (stream->captured.capture == capture) stream->captured = {};
    }
    *phGraph = nullptr;
    if (capture->invalidated) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
    Require(AllLeadTo(GraphOf(capture->graph), last), CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a stream of the capture has work that the first has not waited for");
    *phGraph = capture->graph;
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return EnterCuda(__func__, [&] { *captureStatus = StatusOf(StreamOf(hStream)); });
}

// cuda.h no longer declares this version, which every driver since 11.3 has.
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes, size_t* count) {
  return EnterCuda(__func__, [&] {
    const Stream& stream = StreamOf(handle);
    *status = StatusOf(stream);
    if (!stream.captured.capture) return;
    if (id != nullptr) *id = reinterpret_cast<cuuint64_t>(stream.captured.capture->graph);
    if (graph != nullptr) *graph = stream.captured.capture->graph;
    if (nodes != nullptr) *nodes = nullptr;
    if (count != nullptr) *count = 0;
  });
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  Graph destroyed;  // Its user objects end once the lock is free.
  return EnterCuda(__func__, [&] {
    destroyed = std::move(GraphOf(hGraph));
    Graphs().erase(hGraph);
  });
}

}  // extern "C"
}  // namespace commpool::sim
