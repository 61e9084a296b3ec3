#include "client/src/group/graphs.h"

#include <algorithm>

#include "client/src/base/warning.h"
#include "common/nccl_settings.h"

namespace commpool::client {
namespace {

StreamOrder::Memory MemoryOf(const Buffer& buffer) {
  return {buffer.data(), buffer.allocation.size};
}

// Notes the work on the buffer's streams. If one is in another capture than `order`'s, a graph may
// use the buffer.
bool Order(StreamOrder& order, Buffer& buffer, bool poison) noexcept {
  try {
    for (void* stream : buffer.streams) order.End(MemoryOf(buffer), stream);
    if (poison && !buffer.streams.empty()) order.Poison(MemoryOf(buffer), buffer.streams.back());
    return true;
  } catch (const Failure& failure) {
    buffer.in_graph |= failure.code() == Code::kUnsupported;
    return false;
  }
}

}  // namespace

void NoteOnce(std::vector<void*>& streams, void* stream) {
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

void Graphs::Switch(StreamOrder::CaptureId capture) {
  allocator_.PinGraph();
  for (Buffer& buffer : buffers_) buffer.of_capture = false;
  in_capture_.reset();
  capture_ = capture;
  if (capture != StreamOrder::kNoCapture) in_capture_.emplace(*slabs_.source().gpu, capture);
}

void Graphs::Begin(Buffer& buffer, void* stream) {
  if (!in_capture_) return streams_.Begin(MemoryOf(buffer), stream);
  streams_.BeginInGraph(MemoryOf(buffer), stream, slabs_.source().stream_limit);
  in_capture_->Begin(MemoryOf(buffer), stream);
  NoteOnce(graph_streams_, stream);
  if (!buffer.slab().exportable() && slabs_.source().group.size > 1 && RegistersInGraphs()) {
    WarnOnce(
        "a CUDA graph has a buffer in a slab that is neither planned nor reserved. If NCCL "
        "fails to register that in the capture, it keeps the memory for good: mark a step or "
        "reserve room before capturing, or set NCCL_GRAPH_REGISTER=0");
  }
}

void Graphs::HandToStream(Buffer& buffer, void* stream) {
  if (buffer.in_graph) return;  // Within a graph, the order is that of the capture.
  streams_.End(MemoryOf(buffer), buffer.streams.front());
  streams_.Begin(MemoryOf(buffer), stream);
}

void Graphs::EndUse(Buffer& buffer, void* stream) {
  const bool captured = buffer.of_capture && streams_.CaptureOf(stream) == capture_;
  if (buffer.in_graph && !captured) return;  // It will be pinned.
  if (captured) {
    in_capture_->End(MemoryOf(buffer), stream);
    NoteOnce(graph_streams_, stream);
  } else if (poison_) {
    streams_.Poison(MemoryOf(buffer), stream);
  } else {
    streams_.End(MemoryOf(buffer), stream);
  }
  buffer.streams.clear();
  buffer.use_ended = true;
}

bool Graphs::Release(Buffer& buffer, bool group_is_closed) noexcept {
  if (std::exchange(buffer.of_capture, false) && Order(*in_capture_, buffer, /*poison=*/false)) {
    for (void* stream : buffer.streams) NoteOnce(graph_streams_, stream);
    buffer.slab().MarkDiscard();
    allocator_.ReleaseInGraph(buffer.allocation);
  } else {
    const bool ordered = !buffer.in_graph && Order(streams_, buffer, poison_);
    if (buffer.in_graph) buffer.slab().MarkDiscard();
    if (buffer.in_graph || (!ordered && !group_is_closed)) {
      pinned_.push_back(&buffer);
      return false;
    }
    allocator_.Release(buffer.allocation);
  }
  buffer.streams.clear();
  buffer.in_graph = buffer.use_ended = false;
  return true;
}

std::vector<Buffer*> Graphs::Unpin(void* stream) {
  for (Buffer& buffer : buffers_) {
    if (std::exchange(buffer.in_graph, false)) NoteOnce(buffer.streams, stream);
  }
  if (!allocator_.pins().empty()) NoteOnce(graph_streams_, stream);
  UnpinRanges();
  return std::exchange(pinned_, {});
}

void Graphs::UnpinRanges() {
  for (const Range& pin : allocator_.pins()) {
    const StreamOrder::Memory memory(slabs_.at(pin.slab).data() + pin.offset, pin.size);
    for (void* stream : graph_streams_) streams_.End(memory, stream);
  }
  graph_streams_.clear();
  allocator_.UnpinGraphs();
}

std::vector<Buffer*> Graphs::Close(bool unpin) {
  SwitchTo(StreamOrder::kNoCapture);
  // If that fails the GPU has gone, and runs no graph.
  if (unpin && !Quietly([&] { UnpinRanges(); })) allocator_.UnpinGraphs();
  for (Buffer& buffer : buffers_) buffer.in_graph &= !unpin;
  return std::exchange(pinned_, {});
}

void Graphs::OrderLive() {
  for (Buffer& buffer : buffers_) Order(streams_, buffer, /*poison=*/false);
}

}  // namespace commpool::client
