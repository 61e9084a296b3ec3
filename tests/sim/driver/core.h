// What every simulated call goes through: one lock, the counters, injected faults and violations.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>

#include "common/failure.h"

namespace commpool::sim {

// Guards all the simulation's state in this process. Everything below REQUIRES it, except Enter().
std::mutex& Lock();

// State that outlives exit-time destructors, as a driver's does.
template <typename State>
State& Immortal() {
  static State* const state = new State;
  return *state;
}

// Ends a call with `result`. By itself it is an answer that a correct caller may get.
struct Refusal {
  int result;
};

// Counts and prints a broken rule, which a caller that ignores results would otherwise hide.
void NoteViolation(const std::string& what);

// The body of a function that the real library has and this one lacks. It is a violation, since
// nothing that follows can be trusted. It takes the lock itself, and returns `result`.
int NotSimulated(std::string_view function, int result);

// Ends the call as a violation unless `holds`.
template <typename... Parts>
void Require(bool holds, int result, const Parts&... what) {
  if (holds) return;
  NoteViolation(Cat(what...));
  throw Refusal{result};
}

enum class Library { kCuda, kNccl, kNvml };

// Takes the lock, counts the call, and runs `body` unless a fault is due. Returns the call's
// result.
int Enter(Library library, std::string_view function, const std::function<void()>& body) noexcept;

// Real time in seconds, which is the same in every process.
double Now();

// Makes the current call last that much longer, times COMMPOOL_SIM_SLOWDOWN. The simulation's own
// work counts towards it, and the rest passes once the call has let go of the lock.
void Charge(double seconds);

std::int64_t& Counter(std::string_view name);

// Counts its owner among the live objects of one kind.
class Tally {
 public:
  explicit Tally(std::string_view name) : count_(Counter(name)) { ++count_; }
  Tally(const Tally&) = delete;
  ~Tally() { --count_; }

 private:
  std::int64_t& count_;
};

// A handle's value. None is used twice, so a stale handle is always noticed.
std::uintptr_t NewId();

template <typename Handle>
Handle NewHandle() {
  return reinterpret_cast<Handle>(NewId());
}

// Polls `done`, letting go of the lock in between. Where the real call would hang, this one gives
// up after COMMPOOL_SIM_PATIENCE seconds, as a violation with `result`.
void Await(const std::function<bool()>& done, int result, std::string_view what);

// For a `done` that waits for a known time. Await() then wakes on time, and sees no hang.
void AskAgainAt(double time);

}  // namespace commpool::sim
