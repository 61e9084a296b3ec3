#include "client/turns/job.h"

#include <fcntl.h>
#include <pthread.h>

#include <csignal>

#include "client/turns/ballast.h"

namespace commpool::turns {
namespace {

// For a job that cannot pause while it waits. Two such could wait for each other.
constexpr Seconds kLongestWait{300};

constinit std::atomic<Job*> the_job = nullptr;
constinit std::mutex making_job;

}  // namespace

Job* Job::IfAny() { return the_job; }

Job& Job::Get() {
  if (Job* job = the_job) return *job;
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] {
    the_job = nullptr;
    std::construct_at(&making_job);
    Gate::Reset();
  });
  const std::lock_guard lock(making_job);
  if (the_job == nullptr) the_job = new Job;
  return *the_job;
}

// A rank has to join the others even if it never allocates.
Job::Job() {
  if (ranks.size() > 1) StartSteward();
}

void Job::StartSteward() {
  std::call_once(steward_started_, [this] {
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] {
      ::pthread_setname_np(::pthread_self(), "commpool-turns");
      steward_.Run();
    }).detach();
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  });
}

Job::Outcome Job::Allocate(int device, Bytes size, void** pointer) {
  const OwnCalls own;
  std::call_once(first_allocation_, [this] {
    // It tells commpoolctl that the command had a job in it.
    const Fd mark(
        ::open(Cat(Environment("COMMPOOL_TURNS"), "/used").c_str(), O_CREAT | O_CLOEXEC, 0600));
    Lib();
    std::atexit([] {  // Registered late, so that it runs before CUDA's handlers.
      if (Job* job = the_job) job->steward_.Finish();
    });
    StartSteward();
    ranks.Start();
    if (ranks.size() > 1) PollFor(kForEver, [this] { return steward_.device() >= 0; });
  });
  if (ranks.size() > 1 && device != steward_.device()) {
    std::call_once(other_gpu_, [&] {
      Say("rank ", ranks.rank(), " takes turns on cuda:", steward_.device(),
          " only. What it puts on cuda:", device, " stays there until it is freed.");
    });
    return Outcome::kNotServed;
  }

  // After a refusal torch frees its cache and asks again, except in a capture.
  thread_local Bytes refused = 0;
  const bool again = std::exchange(refused, 0) == size;
  const auto ask = [&](Seconds timeout) { return memory.Allocate(device, size, timeout, pointer); };
  for (;;) {
    const Gate::Pass pass;
    if (!pass || size > kMaxSize) return Outcome::kOutOfMemory;
    commpool_status status = ask({});
    if (status == COMMPOOL_OUT_OF_MEMORY || status == COMMPOOL_TIMEOUT) {
      if (!again && Gate::Get().captures == 0) {
        refused = size;
        return Outcome::kOutOfMemory;
      }
      if (CanPauseToWait()) break;
      status = AwaitRoom(ask);
    }
    if (status == COMMPOOL_OK) return Outcome::kAllocated;
    if (status != COMMPOOL_UNAVAILABLE) {
      Say(Lib().commpool_last_error());
      return Outcome::kOutOfMemory;
    }
    std::call_once(daemon_away_,
                   [] { Say("waiting for the daemon: ", Lib().commpool_last_error()); });
    std::this_thread::sleep_for(Seconds(0.1));
  }
  const bool made = steward_.RetryAfterPause(device, size, [&] { return ask({}) == COMMPOOL_OK; });
  return made ? Outcome::kAllocated : Outcome::kOutOfMemory;
}

void Job::RetryInTurn(int device, const std::function<bool()>& attempt) {
  const OwnCalls own;
  {
    const Gate::Pass pass;
    if (!pass || attempt()) return;
    if (!CanPauseToWait() || memory.SizeOn(device) == 0) return RetryWithBallast(device, attempt);
  }
  steward_.RetryAfterPause(device, 1, attempt);
}

void Job::RetryWithBallast(int device, const std::function<bool()>& attempt) {
  const OwnCalls own;
  std::size_t card = 0;
  CallDriver("cuDeviceTotalMem_v2", &card, device);
  Ballast ballast(memory.Session());
  const auto grow = [&](Seconds timeout) { return ballast.Grow(device, timeout); };
  while (ballast.size() + memory.SizeOn(device) < card) {
    if (AwaitRoom(grow) != COMMPOOL_OK || attempt()) return;
  }
}

commpool_status Job::AwaitRoom(const std::function<commpool_status(Seconds timeout)>& ask) {
  const Seconds start = Now();
  ++steward_.growing;
  commpool_status status = ask(Seconds(0.5));
  if (status == COMMPOOL_TIMEOUT) {
    steward_.NoteWait(LastCause());
    status = ask(kLongestWait);
  }
  --steward_.growing;
  steward_.AddWait(Now() - start);
  return status;
}

}  // namespace commpool::turns
