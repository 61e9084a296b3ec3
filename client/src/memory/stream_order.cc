#include "client/src/memory/stream_order.h"

#include <algorithm>

#include "common/cuda_driver.h"

namespace commpool::client {
namespace {

using CaptureId = StreamOrder::CaptureId;

// The default stream cannot be used while a blocking stream captures, though it is in no capture.
constexpr CaptureId kImplicitCapture = ~CaptureId{0};

// By this name, because the version that cuda.h declares needs a driver for CUDA 12.3.
CaptureId CaptureIdOf(CUstream stream) {
  using Function = CUresult (*)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                const CUgraphNode**, std::size_t*);
  static const auto ask = FindSymbol<Function>(Cuda().library, "cuStreamGetCaptureInfo_v2");
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CheckCuda(ask(stream, &status, &id, nullptr, nullptr, nullptr), "cuStreamGetCaptureInfo");
  return id + 1;  // Nothing says that the driver's is never 0.
}

// REQUIRES: the context is current.
CaptureId CaptureInContext(void* stream) {
  if (stream == CU_STREAM_PER_THREAD) {
    throw Failure(Code::kInvalidArgument,
                  "the per-thread default stream is another stream on each thread, so reuse cannot "
                  "be ordered after it: pass a stream that you created");
  }
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = Cuda().cuStreamIsCapturing(static_cast<CUstream>(stream), &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return kImplicitCapture;
  CheckCuda(result, "cuStreamIsCapturing");
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? StreamOrder::kNoCapture
                                                 : CaptureIdOf(static_cast<CUstream>(stream));
}

}  // namespace

StreamOrder::~StreamOrder() {
  for (const Lane& lane : lanes_) {
    for (const Stamp& stamp : lane.stamps) {
      if (stamp.event != nullptr) Cuda().cuEventDestroy(stamp.event);
    }
  }
}

StreamOrder::CaptureId StreamOrder::CaptureOf(void* stream) const {
  const CudaDevice::Scope scope(device_);
  return CaptureInContext(stream);
}

bool StreamOrder::AnyCapturing() const {
  return std::ranges::any_of(
      lanes_, [this](const Lane& lane) { return CaptureOf(lane.stream) != kNoCapture; });
}

// REQUIRES: the context is current.
void StreamOrder::CheckOrderable(void* stream) const {
  if (CaptureInContext(stream) != capture_ || capture_ == kImplicitCapture) {
    throw Failure(Code::kUnsupported,
                  "a stream that this memory was used on is capturing a CUDA graph, so nothing "
                  "outside that graph can wait for it: try again after the capture");
  }
}

void StreamOrder::Begin(Memory memory, void* stream) {
  Lane& user = LaneOf(stream);
  for (std::size_t i = 0; i < lanes_.size(); ++i) {
    Lane& earlier = lanes_[i];
    if (&earlier == &user) continue;
    const Tick tick = LastUse(earlier, memory);
    if (tick <= user.follows[i]) continue;
    const CudaDevice::Scope scope(device_);
    earlier.awaited = true;
    const Stamp& stamp = StampFor(earlier, tick);
    COMMPOOL_CUDA(cuStreamWaitEvent, user.stream, stamp.event, CU_EVENT_WAIT_DEFAULT);
    user.follows[i] = stamp.tick;
  }
}

void StreamOrder::End(Memory memory, void* stream) {
  const CudaDevice::Scope scope(device_);
  CheckOrderable(stream);
  Lane& lane = LaneOf(stream);
  SetLastUse(lane, memory, ++lane.clock);
  // A capture has no second step in which to do better, and its records cost nothing to replay.
  if (!lane.awaited && capture_ == kNoCapture) return;
  Quietly([&] { StampFor(lane, lane.clock); });  // Or else the next user records it, or fails.
}

void StreamOrder::Poison(Memory memory, void* stream) {
  Begin(memory, stream);
  const CudaDevice::Scope scope(device_);
  COMMPOOL_CUDA(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(memory.data()), 0xff, memory.size(),
                static_cast<CUstream>(stream));
  End(memory, stream);
}

void StreamOrder::BeginInGraph(Memory memory, void* stream, Seconds limit) {
  LaneOf(stream);
  for (Lane& lane : lanes_) {
    if (CaptureOf(lane.stream) == kNoCapture) Await(lane, memory, limit);
  }
}

void StreamOrder::Finish(Memory memory, Seconds limit) {
  for (Lane& lane : lanes_) {
    Await(lane, memory, limit);
    std::erase_if(lane.uses, [&](const Use& use) {
      return use.begin >= memory.data() && use.end <= memory.data() + memory.size();
    });
  }
}

void StreamOrder::Await(Lane& lane, Memory memory, Seconds limit) const {
  const Tick tick = LastUse(lane, memory);
  if (tick == 0) return;
  const CudaDevice::Scope scope(device_);
  CUevent event = StampFor(lane, tick).event;
  CUresult result = CUDA_SUCCESS;
  if (!PollUntil(limit, [&] {
        result = Cuda().cuEventQuery(event);
        return result != CUDA_ERROR_NOT_READY;
      })) {
    throw Failure(Code::kTimeout, "waited ", limit.count(), " s for stream ", lane.stream,
                  " on cuda:", device_.ordinal(), " to finish with ", FormatBytes(memory.size()),
                  ". A collective on it may be missing a rank.");
  }
  CheckCuda(result, "cuEventQuery");
}

StreamOrder::Lane& StreamOrder::LaneOf(void* stream) {
  auto* const handle = static_cast<CUstream>(stream == CU_STREAM_LEGACY ? nullptr : stream);
  const auto found = std::ranges::find(lanes_, handle, &Lane::stream);
  if (found != lanes_.end()) return *found;
  lanes_.push_back({.stream = handle});
  for (Lane& lane : lanes_) lane.follows.resize(lanes_.size());
  return lanes_.back();
}

StreamOrder::Tick StreamOrder::LastUse(const Lane& lane, Memory memory) {
  Tick last = 0;
  auto use = std::ranges::upper_bound(lane.uses, memory.data(), {}, &Use::end);
  for (; use != lane.uses.end() && use->begin < memory.data() + memory.size(); ++use) {
    last = std::max(last, use->tick);
  }
  return last;
}

void StreamOrder::SetLastUse(Lane& lane, Memory memory, Tick tick) {
  const Use now{memory.data(), memory.data() + memory.size(), tick};
  const auto first = std::ranges::upper_bound(lane.uses, now.begin, {}, &Use::end);
  const auto last = std::ranges::lower_bound(first, lane.uses.end(), now.end, {}, &Use::begin);
  // What sticks out on either side of `now` keeps its old tick.
  std::array<Use, 3> pieces{};
  auto* end = pieces.begin();
  if (first != last && first->begin < now.begin) *end++ = {first->begin, now.begin, first->tick};
  *end++ = now;
  if (first != last && last[-1].end > now.end) *end++ = {now.end, last[-1].end, last[-1].tick};
  lane.uses.insert(lane.uses.erase(first, last), pieces.begin(), end);
}

// The earliest stamp that follows `tick`, recorded now if there is none.
const StreamOrder::Stamp& StreamOrder::StampFor(Lane& lane, Tick tick) const {
  for (std::size_t age = 0; age < lane.stamps.size(); ++age) {
    const Stamp& stamp = lane.stamps[(lane.next_stamp + age) % lane.stamps.size()];
    if (stamp.tick >= tick) return stamp;
  }
  CheckOrderable(lane.stream);
  Stamp& stamp = lane.stamps[lane.next_stamp];
  if (stamp.event == nullptr) COMMPOOL_CUDA(cuEventCreate, &stamp.event, CU_EVENT_DISABLE_TIMING);
  COMMPOOL_CUDA(cuEventRecord, stamp.event, lane.stream);
  stamp.tick = lane.clock;
  lane.next_stamp = (lane.next_stamp + 1) % lane.stamps.size();
  return stamp;
}

}  // namespace commpool::client
