#include "tests/sim/driver/streams.h"

#include <map>
#include <thread>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/ipc_event.h"
#include "tests/sim/driver/poison.h"

namespace commpool::sim {
namespace {

struct Event {
  Event(int gpu, std::shared_ptr<IpcEvent> ipc) : resident(gpu), ipc(std::move(ipc)) {}

  ContextResident resident;
  // These two are shared with the graphs that use it.
  std::shared_ptr<IpcEvent> ipc;  // Null unless it is an interprocess event.
  std::shared_ptr<Marker> marker = std::make_shared<Marker>();
  CapturePoint captured;
  Tally tally{"events"};
};

struct Streams {
  std::map<CUstream, Stream> created;
  // By card and thread. The legacy stream belongs to no thread.
  std::map<std::pair<int, std::thread::id>, Stream> defaults;
  std::map<CUevent, Event> events;
};

Streams& TheStreams() { return Immortal<Streams>(); }

Event& EventOf(CUevent handle) {
  Require(TheStreams().events.contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such event");
  return TheStreams().events.at(handle);
}

CUevent AddEvent(const std::shared_ptr<IpcEvent>& ipc) {
  return TheStreams().events.try_emplace(NewHandle<CUevent>(), CurrentGpu(), ipc).first->first;
}

// An event's marker, brought up to date with what other processes have recorded.
const Marker& Latest(Marker& marker, IpcEvent* ipc) {
  if (ipc != nullptr) marker = ipc->TakeNewRecord().value_or(marker);
  return marker;
}

// The marker that the host waits for when it waits for an event.
Marker HostMarker(CUevent handle) {
  RequireNoCapture();
  const Event& event = EventOf(handle);
  Require(!event.captured.capture, CUDA_ERROR_CAPTURED_EVENT,
          "the event was recorded during capture");
  return Latest(*event.marker, event.ipc.get());
}

Marker HostMarker(CUstream handle) {
  Stream& stream = StreamOf(handle);
  RequireNotCapturing(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  RequireNoCapture();
  return EndOf(stream.queue);
}

// An external record is a node of the graph. Any other only marks a point in the capture.
void Record(CUevent handle, CUstream stream_handle, bool external) {
  Stream& stream = StreamOf(stream_handle);
  Event& event = EventOf(handle);
  Require(event.resident.gpu() == stream.gpu, CUDA_ERROR_INVALID_HANDLE,
          "the event and the stream are of different contexts");
  event.captured = external ? CapturePoint() : stream.captured;
  if (event.captured.capture) return;
  Submit(stream, [marker = event.marker, ipc = event.ipc] {
    Work work = ipc ? ipc->Record() : Work();
    work.queued = [marker, offer = std::move(work.queued)](const Marker& now) {
      *marker = now;
      if (offer) offer(now);
    };
    return work;
  });
}

}  // namespace

Stream& StreamOf(CUstream handle, std::optional<int> of_gpu) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    const int gpu = of_gpu ? *of_gpu : CurrentGpu();
    const bool legacy = handle != CU_STREAM_PER_THREAD;
    Stream& stream =
        TheStreams().defaults[{gpu, legacy ? std::thread::id() : std::this_thread::get_id()}];
    stream.gpu = gpu;
    stream.legacy = legacy;
    return stream;
  }
  Require(TheStreams().created.contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such stream");
  return TheStreams().created.at(handle);
}

std::vector<Stream*> AllStreams() {
  std::vector<Stream*> streams;
  streams.reserve(TheStreams().created.size() + TheStreams().defaults.size());
  for (auto& [handle, stream] : TheStreams().created) streams.push_back(&stream);
  for (auto& [owner, stream] : TheStreams().defaults) streams.push_back(&stream);
  return streams;
}

Marker Submit(Stream& stream, const Launch& launch) {
  if (!stream.captured.capture) return Submit(stream, launch());
  AddNode(stream, launch);
  return {};
}

Marker Submit(Stream& stream, Work work) {
  if (stream.captured.capture) return Submit(stream, [work = std::move(work)] { return work; });
  for (Stream* other : AllStreams()) {
    if (other->gpu == stream.gpu && other->blocking && stream.blocking &&
        other->legacy != stream.legacy) {
      RequireNotCapturing(*other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      work.after.push_back(EndOf(other->queue));
    }
  }
  return Push(stream.queue, std::move(work));
}

extern "C" {

CUresult cuStreamCreate(CUstream* phStream, unsigned int Flags) {
  return EnterCuda(__func__, [&] {
    const int gpu = CurrentGpu();
    RequireRoom(gpu);
    *phStream = NewHandle<CUstream>();
    Stream& stream = TheStreams().created[*phStream];
    stream.gpu = gpu;
    stream.blocking = (Flags & CU_STREAM_NON_BLOCKING) == 0;
    stream.resident.emplace(gpu);
    ++Counter("streams");
  });
}

CUresult cuStreamDestroy(CUstream hStream) {
  return EnterCuda(__func__, [&] {
    Require(TheStreams().created.erase(hStream) == 1, CUDA_ERROR_INVALID_HANDLE, "no such stream");
    --Counter("streams");
  });
}

CUresult cuStreamQuery(CUstream hStream) {
  return EnterCuda(__func__, [&] {
    if (!Poll(HostMarker(hStream))) throw Refusal{CUDA_ERROR_NOT_READY};
  });
}

CUresult cuStreamSynchronize(CUstream hStream) {
  return EnterCuda(__func__, [&] { Finish(HostMarker(hStream)); });
}

CUresult cuCtxSynchronize() {
  return EnterCuda(__func__, [&] {
    const int gpu = CurrentGpu();
    Work join;
    for (Stream* stream : AllStreams()) {
      if (stream->gpu != gpu) continue;
      RequireNotCapturing(*stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
      join.after.push_back(EndOf(stream->queue));
    }
    Finish(Push(std::make_shared<Queue>(), std::move(join)));
    PoisonIdleStreams(gpu);
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags) {
  return EnterCuda(__func__, [&] {
    Stream& stream = StreamOf(hStream);
    const Event& event = EventOf(hEvent);
    if (event.captured.capture) return JoinCapture(stream, event.captured);
    if (Flags != CU_EVENT_WAIT_EXTERNAL && event.marker->queue != nullptr) {
      RequireNotCapturing(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
    Submit(stream, [marker = event.marker, ipc = event.ipc] {
      return Work{.after = {Latest(*marker, ipc.get())}};
    });
  });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned int Flags) {
  return EnterCuda(__func__, [&] {
    const bool shared = (Flags & CU_EVENT_INTERPROCESS) != 0;
    Require(!shared || (Flags & CU_EVENT_DISABLE_TIMING) != 0, CUDA_ERROR_INVALID_VALUE,
            "an interprocess event must have its timing disabled");
    *phEvent = AddEvent(shared ? std::make_shared<IpcEvent>() : nullptr);
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* pHandle, CUevent event) {
  return EnterCuda(__func__, [&] {
    Require(EventOf(event).ipc != nullptr, CUDA_ERROR_INVALID_HANDLE,
            "the event was not made for other processes");
    EventOf(event).ipc->name().PutIn(*pHandle);
  });
}

CUresult cuIpcOpenEventHandle(CUevent* phEvent, CUipcEventHandle handle) {
  return EnterCuda(__func__,
                   [&] { *phEvent = AddEvent(std::make_shared<IpcEvent>(IpcName::In(handle))); });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return EnterCuda(__func__, [&] {
    EventOf(hEvent);
    TheStreams().events.erase(hEvent);
  });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  return EnterCuda(__func__, [&] { Record(hEvent, hStream, /*external=*/false); });
}

CUresult cuEventRecordWithFlags(CUevent hEvent, CUstream hStream, unsigned int flags) {
  return EnterCuda(__func__, [&] { Record(hEvent, hStream, flags == CU_EVENT_RECORD_EXTERNAL); });
}

CUresult cuEventElapsedTime(float* pMilliseconds, CUevent hStart, CUevent hEnd) {
  return EnterCuda(__func__, [&] {
    const Marker start = HostMarker(hStart);
    const Marker end = HostMarker(hEnd);
    if (!start.Passed() || !end.Passed()) throw Refusal{CUDA_ERROR_NOT_READY};
    *pMilliseconds = static_cast<float>(1000 * (end.time - start.time));
  });
}

CUresult cuEventQuery(CUevent hEvent) {
  return EnterCuda(__func__, [&] {
    if (!Poll(HostMarker(hEvent))) throw Refusal{CUDA_ERROR_NOT_READY};
  });
}

CUresult cuEventSynchronize(CUevent hEvent) {
  return EnterCuda(__func__, [&] { Finish(HostMarker(hEvent)); });
}

}  // extern "C"
}  // namespace commpool::sim
