#include "tests/sim/capture.h"

#include <set>
#include <utility>

#include "tests/sim/core.h"

namespace commpool::sim {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::set<CUgraph>& Graphs() { return Immortal<std::set<CUgraph>>(); }

bool Binds(const Capture& capture) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  }
  return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
         capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

}  // namespace

void RequireNoCapture() {
  for (Stream* stream : AllStreams()) {
    if (stream->capture && Binds(*stream->capture)) {
      RequireNotCapturing(*stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
}

void RequireNotCapturing(Stream& stream, CUresult result) {
  if (stream.capture) stream.capture->invalidated = true;
  Require(!stream.capture, result, "not allowed while a stream captures a graph");
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return EnterCuda(__func__, [&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  return EnterCuda(__func__, [&] {
    Stream& stream = StreamOf(hStream);
    Require(!stream.legacy && !stream.capture, CUDA_ERROR_ILLEGAL_STATE,
            "this stream cannot begin a capture");
    stream.capture = Capture{mode};
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return EnterCuda(__func__, [&] {
    const std::optional<Capture> capture = std::exchange(StreamOf(hStream).capture, {});
    Require(capture.has_value(), CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    *phGraph = nullptr;
    if (capture->invalidated) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
    *phGraph = *Graphs().insert(NewHandle<CUgraph>()).first;
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return EnterCuda(__func__, [&] {
    const Stream& stream = StreamOf(hStream);
    for (const Stream* other : AllStreams()) {
      if (stream.legacy && other->gpu == stream.gpu && other->blocking && other->capture) {
        throw Refusal{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
      }
    }
    *captureStatus = !stream.capture               ? CU_STREAM_CAPTURE_STATUS_NONE
                     : stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                   : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  return EnterCuda(__func__, [&] {
    Require(Graphs().erase(hGraph) == 1, CUDA_ERROR_INVALID_VALUE, "no such graph");
  });
}

}  // extern "C"
}  // namespace commpool::sim
