// Room for all the ranks of a group, or for none.
#pragma once

#include "client/src/collective/agreement.h"
#include "client/src/memory/slabs.h"

namespace commpool::client {

// How one rank asks its daemon for room, and gives it back.
struct RoomCalls {
  std::function<void(Gang, Seconds timeout)> claim;
  std::function<void()> release;
  std::function<bool()> holds_memory;  // If that is true of any rank, none waits.
};

// Collective. Returns once every rank has its room. If it throws, the caller releases what it has.
//
// Two groups cannot deadlock on one daemon, which admits the ranks that share it together. Daemons
// do not talk, so between them it is the order of their ids that prevents it: the ranks wait at one
// daemon at a time, and meanwhile hold room only at lower ones. The higher ones are tried without a
// wait, so a group that finds room everywhere meets three times, however many nodes it spans.
void AdmitTogether(Agreement& agreement, Operation operation, const RoomCalls& calls,
                   Seconds timeout);

// While it lives, each rank has a claim that its next leases draw on.
class Admission {
 public:
  // Collective. `size` is this rank's. If some rank holds slabs already, none waits for more. With
  // a `promise`, which every rank has or none, the room comes from that.
  Admission(Slabs& slabs, Agreement& agreement, Room use, Bytes size, Seconds timeout,
            std::optional<RoomSource> promise = std::nullopt);

 private:
  struct Releaser {
    void operator()(Slabs* slabs) const { slabs->ReleaseRoom(); }
  };

  const std::unique_ptr<Slabs, Releaser> release_;
};

}  // namespace commpool::client
