// The memory of torch's allocator: one region for each GPU, and one lazy turn over them.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "client/turns/base.h"
#include "client/turns/library.h"
#include "client/turns/ranks.h"
#include "common/bytes.h"
#include "common/mutex.h"

namespace commpool::turns {

// It lives until the process ends.
class Memory {
 public:
  // Room for a take to wait for, on top of the regions.
  struct Room {
    int device = 0;
    Bytes size = 0;  // All that the turn is to have of the device. 0 for nothing more.
  };

  // For any thread. It connects, the first time.
  commpool_session* Session();
  // For any thread that is inside the gate, and for the steward.
  commpool_status Allocate(int device, Bytes size, Seconds timeout, void** pointer);
  // For any thread. Returns false if `pointer` is not from Allocate().
  bool Free(void* pointer);
  bool Contains(const void* pointer);
  Bytes SizeOn(int device);
  // What is enough for one more allocation.
  Room RoomFor(int device, Bytes size);

  // The rest are for the steward alone.

  // Makes the takes collective and sole, over this device. Returns false if a rank has ended.
  bool Join(Ranks& ranks, int device);
  // The takes are this process's own from now on.
  void Part() { group_ = nullptr; }
  std::vector<int> Devices();
  // As of the latest heartbeat, with no call to the daemon.
  bool MayBeWanted();
  bool IsWanted();
  // REQUIRES: the gate is closed and empty. `dead` need not be copied.
  commpool_status Release(std::span<const commpool_span> dead);
  commpool_status Take(Room room, Seconds timeout);
  void GiveUpRoom() { turn_ = OpenTurn({}); }
  // Of the latest take.
  Bytes copied() const { return copied_; }
  Seconds copy_time() const { return copy_time_; }

 private:
  using Regions = std::map<int, commpool_region*>;
  struct Segment {
    commpool_buffer* buffer;
    int device;
    Bytes size;
  };
  struct DestroyTurn {
    void operator()(commpool_turn* turn) const { Lib().commpool_turn_destroy(turn); }
  };
  using Turn = std::unique_ptr<commpool_turn, DestroyTurn>;

  commpool_region* RegionOn(int device);
  Regions regions();
  void ReleaseFreed();
  Turn OpenTurn(Room room);

  Mutex opening_;
  std::once_flag connected_;
  commpool_session* session_ = nullptr;
  Mutex mutex_;
  Regions regions_ COMMPOOL_GUARDED_BY(mutex_);
  std::map<const void*, Segment> segments_ COMMPOOL_GUARDED_BY(mutex_);
  std::vector<Segment> freed_ COMMPOOL_GUARDED_BY(mutex_);

  commpool_group* group_ = nullptr;
  Turn turn_;
  std::size_t regions_in_turn_ = 0;
  Bytes copied_ = 0;
  Seconds copy_time_{};
};

}  // namespace commpool::turns
