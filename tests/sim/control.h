// A test's controls over the simulated driver in its own process. They are found at run time, so
// that one test program also runs on a real driver. All but Present() REQUIRE the simulated one.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/dynamic_library.h"
#include "tests/sim/control_abi.h"

namespace commpool::sim {
namespace detail {

inline void* Driver() {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library;
}

struct Controls {
  void* library = Driver();

  COMMPOOL_BIND(commpool_sim_count);
  COMMPOOL_BIND(commpool_sim_fail);
  COMMPOOL_BIND(commpool_sim_clear_faults);
  COMMPOOL_BIND(commpool_sim_take_violations);
};

}  // namespace detail

// Whether this process's libcuda.so.1 is the simulated one.
inline bool Present() {
  return detail::Driver() != nullptr && ::dlsym(detail::Driver(), "commpool_sim_count") != nullptr;
}

// The directory that holds the simulated libraries.
inline std::filesystem::path Directory() {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(detail::Controls().commpool_sim_count), &library);
  return std::filesystem::absolute(library.dli_fname).parent_path();
}

// The calls so far to a function, named without its "_v2", or one of the counters in README.md.
inline std::int64_t Count(const char* name) { return detail::Controls().commpool_sim_count(name); }

inline constexpr std::int64_t kEveryCall = 0;

// Makes the `call`-th call to `function` from now, counting from 1, do nothing and give `result`.
inline void Fail(const char* function, std::int64_t call = 1,
                 int result = COMMPOOL_SIM_SOME_ERROR) {
  detail::Controls().commpool_sim_fail(function, call, result);
}

// Makes every call to `function` do nothing and report success.
inline void Drop(const char* function) { Fail(function, kEveryCall, 0); }

inline void ClearFaults() { detail::Controls().commpool_sim_clear_faults(); }

// The rules broken since the last call, one a line. Empty if there were none.
inline std::string TakeViolations() { return detail::Controls().commpool_sim_take_violations(); }

}  // namespace commpool::sim
