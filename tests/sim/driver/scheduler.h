// Runs queued work as late, and as far out of order, as CUDA's rules allow.
//
// Nothing runs until someone waits. Then the newest work that may run goes first, whatever its
// stream, and older work that the wait does not depend on stays queued. Of two queued uses of the
// same bytes with no wait between them, the later one comes first. With a COMMPOOL_SIM_SEED the
// choice is made at random instead.
//
// Apart from that, each piece of work is given the virtual time at which a GPU would end it, if the
// host were always ahead: that of all it waits for, plus its own cost.
//
// A copy also takes real time. That starts when it is queued, or when the copies that it waits for
// end, however late its bytes are moved.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/sim/driver/links.h"
#include "tests/sim/driver/memory.h"

namespace commpool::sim {

struct Queue;

// Passed once the first `count` pieces of work on `queue` are done. Passed already if it is empty.
struct Marker {
  std::shared_ptr<Queue> queue;
  std::uint64_t count = 0;
  double time = 0;    // In virtual seconds.
  Booking last_copy;  // Of those before it, the one that should end last.

  bool Passed() const;
};

struct Work {
  // Returns false if it waits for a peer, and is then tried again. Must not block.
  std::function<bool()> run = [] { return true; };
  std::vector<Range> touches;
  std::vector<Marker> after;
  double seconds = 0;
  bool on_link = false;  // It also waits for the earlier work on the link between the ranks.
  std::function<void(const Marker&)> queued;  // Is told the marker just behind it.
  Transfer transfer;
  // These two are set by Push().
  std::uint64_t ticket = 0;
  Booking booking;
};

struct Queue {
  std::deque<Work> pending;
  std::uint64_t done = 0;
  std::uint64_t polls = 0;
  double time = 0;
  Booking last_copy;
};

Marker EndOf(const std::shared_ptr<Queue>& queue);

// Returns the marker just behind `work`.
Marker Push(const std::shared_ptr<Queue>& queue, Work work);

// Runs work until `marker` is passed or waits for a peer or a copy. Returns whether it is passed.
bool Advance(const Marker& marker);

// Advance(), except that the first poll does nothing: one query is no wait.
bool Poll(const Marker& marker);

// Returns when `marker` is passed. Later work starts no sooner than its time.
void Finish(const Marker& marker);

bool HasQueuedWork(Range range);

}  // namespace commpool::sim
