// Time, messages and symbols, for the whole of the preloaded library.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <thread>

#include "common/number.h"
#include "common/posix.h"

namespace commpool::turns {

using Seconds = std::chrono::duration<double>;

inline Seconds Now() { return std::chrono::steady_clock::now().time_since_epoch(); }

// Returns false if `done` is still false after `limit`.
bool PollFor(Seconds limit, const auto& done) {
  const Seconds end = Now() + limit;
  for (Seconds nap{50e-6}; !done(); nap = std::min(2 * nap, Seconds(0.005))) {
    if (Now() > end) return false;
    std::this_thread::sleep_for(nap);
  }
  return true;
}

inline constexpr Seconds kForEver{std::numeric_limits<double>::infinity()};

// One line on standard error, in one write, so that the lines of ranks do not mix.
void Say(const auto&... parts) {
  const std::string line = Cat("commpool: ", parts..., "\n");
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

[[noreturn]] void Refuse(const auto&... why) {
  Say("this job cannot take turns: ", why...);
  ::_exit(1);
}

inline int Number(const char* name, int otherwise) {
  return ToNumber(Environment(name), std::numeric_limits<int>::min()).value_or(otherwise);
}

// Whether `address` is in a library whose path contains `name`.
inline bool IsIn(const char* name, const void* address) {
  Dl_info info{};
  return ::dladdr(address, &info) != 0 && std::strstr(info.dli_fname, name) != nullptr;
}

// The C library's dlsym.
void* RealSymbol(void* library, const char* name);

// Null unless `library` is loaded and has it.
inline void* LoadedSymbol(const char* library, const char* name) {
  void* handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? RealSymbol(handle, name) : nullptr;
}

// Calls the driver past the gate. REQUIRES: it is loaded.
template <typename... Arguments>
int CallDriver(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(LoadedSymbol("libcuda.so.1", name))(arguments...);
}

}  // namespace commpool::turns
