#include "tests/sim/driver/scheduler.h"

#include <algorithm>
#include <map>
#include <random>
#include <ranges>
#include <set>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

using Queues = std::vector<std::shared_ptr<Queue>>;

// How far into a queue a race is looked for, so that long queues do not take quadratic time.
constexpr std::size_t kLookahead = 256;

struct Scheduler {
  Queues busy;  // Keeps a destroyed stream's work alive.
  std::uint64_t tickets = 0;
  double host_time = 0;
  double link_time = 0;
  const std::uint64_t seed = Seed();
  std::mt19937_64 random{seed};
  std::weak_ptr<Queue> favourite;
};

Scheduler& TheScheduler() { return Immortal<Scheduler>(); }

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

bool Touches(const Work& work, Range range) {
  return std::ranges::any_of(work.touches, [&](Range other) { return other.Overlaps(range); });
}

// Whether `queue` holds later work on the memory of `work`.
bool CanOvertake(const Queue& queue, const Work& work) {
  return std::ranges::any_of(queue.pending | std::views::take(kLookahead), [&](const Work& other) {
    return other.ticket > work.ticket &&
           std::ranges::any_of(work.touches, [&](Range range) { return Touches(other, range); });
  });
}

// The queue with the newest work at its head, unless another can overtake that work.
std::shared_ptr<Queue> MostHostile(Queues runnable) {
  auto choice = std::ranges::max_element(
      runnable, {}, [](const auto& queue) { return queue->pending.front().ticket; });
  for (;;) {
    std::shared_ptr<Queue> queue = *choice;
    runnable.erase(choice);
    choice = std::ranges::find_if(
        runnable, [&](const auto& other) { return CanOvertake(*other, queue->pending.front()); });
    if (choice == runnable.end()) return queue;
  }
}

// Stays with one queue for a while, so that streams drift far apart.
std::shared_ptr<Queue> AtRandom(const Queues& runnable) {
  Scheduler& scheduler = TheScheduler();
  if (scheduler.random() % 16 == 0 ||
      std::ranges::count(runnable, scheduler.favourite.lock()) == 0) {
    scheduler.favourite = runnable[scheduler.random() % runnable.size()];
  }
  return scheduler.favourite.lock();
}

void Time(Queue& queue, const Work& work) {
  Scheduler& scheduler = TheScheduler();
  double start =
      std::max({queue.time, scheduler.host_time, work.on_link ? scheduler.link_time : 0});
  for (const Marker& marker : work.after) start = std::max(start, marker.time);
  queue.time = start + work.seconds;
  if (work.on_link) scheduler.link_time = queue.time;
}

void BookTransfer(Queue& queue, Work& work) {
  for (const Marker& marker : work.after) {
    queue.last_copy =
        std::ranges::max(queue.last_copy, marker.last_copy, {}, &Booking::earliest_end);
  }
  work.booking = Book(work.transfer, queue.last_copy);
  if (work.booking.id != 0) queue.last_copy = work.booking;
}

// Returns whether the work is done.
bool Attempt(Work& work) {
  if (work.run && !work.run()) return false;
  work.run = nullptr;
  return HasEnded(work.booking);
}

}  // namespace

bool Marker::Passed() const { return queue == nullptr || queue->done >= count; }

Marker EndOf(const std::shared_ptr<Queue>& queue) {
  return {queue, queue->done + queue->pending.size(), queue->time, queue->last_copy};
}

Marker Push(const std::shared_ptr<Queue>& queue, Work work) {
  BookTransfer(*queue, work);
  if (queue->pending.empty()) TheScheduler().busy.push_back(queue);
  work.ticket = ++TheScheduler().tickets;
  Time(*queue, work);
  const Work& pushed = queue->pending.emplace_back(std::move(work));
  ++Counter("queued");
  if (pushed.queued) pushed.queued(EndOf(queue));
  return EndOf(queue);
}

bool Advance(const Marker& marker) {
  auto needs = Needs(marker);
  std::set<const Queue*> waiting;
  while (!marker.Passed()) {
    Queues runnable;
    for (const std::shared_ptr<Queue>& queue : TheScheduler().busy) {
      if (!waiting.contains(queue.get()) &&
          std::ranges::all_of(queue->pending.front().after, &Marker::Passed)) {
        runnable.push_back(queue);
      }
    }
    const auto needed = [&](const auto& queue) { return needs[queue.get()] > queue->done; };
    if (std::ranges::none_of(runnable, needed)) return false;
    const std::shared_ptr<Queue> next =
        TheScheduler().seed == 0 ? MostHostile(std::move(runnable)) : AtRandom(runnable);
    if (!Attempt(next->pending.front())) {
      waiting.insert(next.get());
      continue;
    }
    next->pending.pop_front();
    ++next->done;
    --Counter("queued");
    if (next->pending.empty()) std::erase(TheScheduler().busy, next);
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
  Await([&] { return Advance(marker); }, CUDA_ERROR_LAUNCH_TIMEOUT, "a peer's collective or event");
  TheScheduler().host_time = std::max(TheScheduler().host_time, marker.time);
}

bool HasQueuedWork(Range range) {
  for (const std::shared_ptr<Queue>& queue : TheScheduler().busy) {
    for (const Work& work : queue->pending) {
      if (Touches(work, range)) return true;
    }
  }
  return false;
}

}  // namespace commpool::sim
