#include "tests/sim/driver/core.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <sstream>
#include <thread>
#include <tuple>
#include <vector>

#include "common/posix.h"
#include "tests/sim/control_abi.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

constexpr int kUnknownError = 999;  // In both CUDA and NVML.
constexpr int kNcclSystemError = 2;

struct Fault {
  std::string function;
  std::int64_t call;  // The function's count at which it fires. 0 means every call.
  int result;
};

// Reads "name[:k[:result]],...".
std::vector<Fault> FaultsFromEnvironment() {
  std::istringstream list{std::string(Setting("COMMPOOL_SIM_FAIL"))};
  std::vector<Fault> faults;
  for (std::string entry; std::getline(list, entry, ',');) {
    std::istringstream fields(entry);
    Fault& fault = faults.emplace_back(Fault{"", 0, COMMPOOL_SIM_SOME_ERROR});
    std::getline(fields, fault.function, ':');
    if (std::string field; std::getline(fields, field, ':')) {
      fault.call = ParseInteger("a call in COMMPOOL_SIM_FAIL", field);
    }
    if (std::string field; std::getline(fields, field)) {
      fault.result = static_cast<int>(ParseInteger("a result in COMMPOOL_SIM_FAIL", field));
    }
  }
  return faults;
}

struct Core {
  std::map<std::string, std::int64_t, std::less<>> counters;
  std::vector<Fault> faults = FaultsFromEnvironment();
  std::string violations;
  std::uintptr_t last_id = 0x1000;
};

thread_local std::string_view current_function = "a collective";

using Seconds = std::chrono::duration<double>;

constexpr double kNever = std::numeric_limits<double>::infinity();
// A sleep may end this late, which is longer than most driver calls take.
constexpr double kOversleep = 200e-6;

thread_local double charged = 0;  // For the current call.
thread_local double next_question = kNever;

void PassTimeUntil(double time) {
  std::this_thread::sleep_for(Seconds(time - kOversleep - Now()));
  while (Now() < time) {
  }
}

// Adds a line to the file that the environment variable `name` names, if it is set.
void Append(const char* name, std::string_view function, const auto& outcome) {
  const char* path = std::getenv(name);
  if (path == nullptr) return;
  const Fd file(::open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600));
  ::dprintf(file.get(), "%s\n", Cat(::getpid(), ' ', function, ' ', outcome).c_str());
}

int Run(Library library, std::string_view function, const std::function<void()>& body) {
  const int some_error = library == Library::kNccl ? kNcclSystemError : kUnknownError;
  const std::int64_t call = ++Counter(function);
  for (const Fault& fault : Immortal<Core>().faults) {
    if (fault.function == function && (fault.call == 0 || fault.call == call)) {
      return fault.result == COMMPOOL_SIM_SOME_ERROR ? some_error : fault.result;
    }
  }
  // See tests/support/preload/fault_injector.cc.
  static const auto is_due =
      reinterpret_cast<bool (*)(const char*)>(::dlsym(RTLD_DEFAULT, "commpool_fault_is_due"));
  if (is_due != nullptr && is_due(std::string(function).c_str())) return some_error;
  try {
    body();
    return 0;
  } catch (const Refusal& refusal) {
    return refusal.result;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "simulated driver: %s\n", Cat(function, ": ", error.what()).c_str());
    return some_error;
  }
}

}  // namespace

std::mutex& Lock() {
  // A data loader forks while other threads are in here.
  static const int held_over_forks =
      ::pthread_atfork([] { Lock().lock(); }, [] { Lock().unlock(); }, [] { Lock().unlock(); });
  std::ignore = held_over_forks;
  return Immortal<std::mutex>();
}

void NoteViolation(const std::string& what) {
  const std::string line = Cat(current_function, ": ", what);
  ++Counter("violations");
  Immortal<Core>().violations += line + '\n';
  Append("COMMPOOL_SIM_TRACE", "violation", line);
  Append("COMMPOOL_SIM_VIOLATIONS", "violation in", line);
  std::fprintf(stderr, "simulated driver: violation in %s\n", line.c_str());
}

int NotSimulated(std::string_view function, int result) {
  const std::lock_guard lock(Lock());
  current_function = function;
  NoteViolation("this is not simulated");
  return result;
}

int Enter(Library library, std::string_view function, const std::function<void()>& body) noexcept {
  function = function.substr(0, function.find("_v"));
  const double start = Now();
  charged = 0;
  std::unique_lock lock(Lock());
  current_function = function;
  if (library == Library::kCuda) ++Counter("cuda_calls");
  if (library == Library::kNccl) ++Counter("nccl_calls");
  const int result = Run(library, function, body);
  Append("COMMPOOL_SIM_TRACE", function, result);
  lock.unlock();
  if (charged > 0) PassTimeUntil(start + charged);
  return result;
}

double Now() { return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void Charge(double seconds) { charged += seconds * Slowdown(); }

std::int64_t& Counter(std::string_view name) {
  auto& counters = Immortal<Core>().counters;
  const auto found = counters.find(name);
  return found != counters.end() ? found->second : counters[std::string(name)];
}

std::uintptr_t NewId() { return Immortal<Core>().last_id += 16; }

void Await(const std::function<bool()>& done, int result, std::string_view what) {
  double since = Now();
  for (double nap = 50e-6;; nap = std::min(2 * nap, 1e-3)) {
    next_question = kNever;
    if (done()) return;
    if (next_question != kNever) since = Now();
    Require(Now() - since < Patience(), result, "would wait for ever for ", what);
    Lock().unlock();
    if (next_question < Now() + nap + kOversleep) {
      PassTimeUntil(next_question);
    } else {
      std::this_thread::sleep_for(Seconds(nap));
    }
    Lock().lock();
  }
}

void AskAgainAt(double time) { next_question = std::min(next_question, time); }

}  // namespace commpool::sim

namespace sim = commpool::sim;

int64_t commpool_sim_count(const char* name) {
  const std::lock_guard lock(sim::Lock());
  return sim::Counter(name);
}

void commpool_sim_fail(const char* function, int64_t call, int result) {
  const std::lock_guard lock(sim::Lock());
  sim::Immortal<sim::Core>().faults.push_back(
      {function, call == 0 ? 0 : sim::Counter(function) + call, result});
}

void commpool_sim_clear_faults() {
  const std::lock_guard lock(sim::Lock());
  sim::Immortal<sim::Core>().faults.clear();
}

const char* commpool_sim_take_violations() {
  thread_local std::string taken;
  const std::lock_guard lock(sim::Lock());
  taken = std::exchange(sim::Immortal<sim::Core>().violations, {});
  return taken.c_str();
}
