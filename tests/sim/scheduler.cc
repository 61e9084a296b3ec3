#include "tests/sim/scheduler.h"

#include <algorithm>
#include <map>
#include <set>

#include "tests/sim/core.h"

namespace commpool::sim {
namespace {

struct Scheduler {
  std::vector<std::shared_ptr<Queue>> busy;  // Keeps a destroyed stream's work alive.
  std::uint64_t tickets = 0;
};

Scheduler& State() { return Immortal<Scheduler>(); }

// For each queue, how much of it must be done before `target` is passed.
std::map<const Queue*, std::uint64_t> Needs(const Marker& target) {
  std::map<const Queue*, std::uint64_t> needs;
  for (std::vector<Marker> open{target}; !open.empty();) {
    const Marker marker = std::move(open.back());
    open.pop_back();
    if (marker.Passed()) continue;
    const Queue& queue = *marker.queue;
    for (auto& need = needs.try_emplace(&queue, queue.done).first->second; need < marker.count;
         ++need) {
      const std::vector<Marker>& after = queue.pending[need - queue.done].after;
      open.insert(open.end(), after.begin(), after.end());
    }
  }
  return needs;
}

}  // namespace

bool Marker::Passed() const { return queue == nullptr || queue->done >= count; }

Marker EndOf(const std::shared_ptr<Queue>& queue) {
  return {queue, queue->done + queue->pending.size()};
}

Marker Push(const std::shared_ptr<Queue>& queue, Work work) {
  if (queue->pending.empty()) State().busy.push_back(queue);
  work.ticket = ++State().tickets;
  queue->pending.push_back(std::move(work));
  ++Counter("queued");
  return EndOf(queue);
}

bool Advance(const Marker& marker) {
  auto needs = Needs(marker);
  std::set<const Queue*> waiting_for_peers;
  while (!marker.Passed()) {
    std::shared_ptr<Queue> newest;
    bool any_needed = false;
    for (const std::shared_ptr<Queue>& queue : State().busy) {
      const Work& work = queue->pending.front();
      if (waiting_for_peers.contains(queue.get()) ||
          !std::ranges::all_of(work.after, &Marker::Passed)) {
        continue;
      }
      any_needed |= needs[queue.get()] > queue->done;
      if (newest == nullptr || work.ticket > newest->pending.front().ticket) newest = queue;
    }
    if (!any_needed) return false;
    if (!newest->pending.front().run()) {
      waiting_for_peers.insert(newest.get());
      continue;
    }
    newest->pending.pop_front();
    ++newest->done;
    --Counter("queued");
    if (newest->pending.empty()) std::erase(State().busy, newest);
  }
  return true;
}

bool Poll(const Marker& marker) {
  if (marker.Passed()) return true;
  if (marker.queue->polls++ == 0) return false;
  if (!Advance(marker)) return false;
  marker.queue->polls = 0;
  return true;
}

void Finish(const Marker& marker) {
  Await([&] { return Advance(marker); }, CUDA_ERROR_LAUNCH_TIMEOUT, "a peer's collective");
}

bool HasQueuedWork(Range range) {
  for (const std::shared_ptr<Queue>& queue : State().busy) {
    for (const Work& work : queue->pending) {
      for (const Range touched : work.touches) {
        if (touched.Overlaps(range)) return true;
      }
    }
  }
  return false;
}

}  // namespace commpool::sim
