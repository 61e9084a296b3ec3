// What CUDA graphs mean for a GPU group's buffers.
#pragma once

#include <deque>

#include "client/src/group/buffer.h"

namespace commpool::client {

// Adds `stream` unless it is there.
void NoteOnce(std::vector<void*>& streams, void* stream);

// Orders each buffer's use on its streams, within a capture or outside any. A graph can be replayed
// at any time, so what a capture has used stays pinned. Not thread-safe.
class Graphs {
 public:
  // All must outlive it. `slabs` are on a GPU, and `buffers` are all the group's handles.
  Graphs(Slabs& slabs, BufferAllocator& allocator, std::deque<Buffer>& buffers, bool poison)
      : streams_(*slabs.source().streams),
        slabs_(slabs),
        allocator_(allocator),
        buffers_(buffers),
        poison_(poison) {}

  // Whether the latest acquire was in a capture. That may have ended since.
  bool capturing() const { return in_capture_.has_value(); }
  std::size_t pinned() const { return pinned_.size(); }

  // Says which capture the next calls are in. What one has released may be reused only in that one.
  void SwitchTo(StreamOrder::CaptureId capture) {
    if (capture != capture_) Switch(capture);
  }

  // Orders a new buffer after its memory's earlier users. In a capture the host waits for those.
  void Begin(Buffer& buffer, void* stream);
  // As in commpool.h. REQUIRES: `stream` has been recorded.
  void HandToStream(Buffer& buffer, void* stream);
  void EndUse(Buffer& buffer, void* stream);
  // Gives the buffer's memory to the allocator, or keeps the buffer pinned and returns false.
  bool Release(Buffer& buffer, bool group_is_closed) noexcept;

  // These two return the buffers that were pinned, to be released again.
  std::vector<Buffer*> Unpin(void* stream);
  std::vector<Buffer*> Close(bool unpin);
  // Notes the work on the buffers that are still live.
  void OrderLive();

 private:
  void Switch(StreamOrder::CaptureId capture);
  void UnpinRanges();

  StreamOrder& streams_;
  Slabs& slabs_;
  BufferAllocator& allocator_;
  std::deque<Buffer>& buffers_;
  const bool poison_;
  StreamOrder::CaptureId capture_ = StreamOrder::kNoCapture;
  std::optional<StreamOrder> in_capture_;
  std::vector<void*> graph_streams_;  // On which the pinned graphs may have been launched.
  std::vector<Buffer*> pinned_;  // Released, but in a graph, or their streams could not be noted.
};

}  // namespace commpool::client
