// Checks of commpool's own invariants. Input from a caller, a peer or the record gets a Failure.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "common/failure.h"

namespace commpool {

template <typename... Values>
[[noreturn, gnu::cold, gnu::noinline]] void FailCheck(const char* file, int line, const char* what,
                                                      const Values&... values) {
  std::fprintf(stderr, "commpool: %s:%d: check failed: %s %s\n", file, line, what,
               Cat(values...).c_str());
  std::abort();
}

}  // namespace commpool

// Aborts unless `condition` holds, and prints the other arguments. It is for where going on would
// corrupt memory or the accounts.
#define COMMPOOL_CHECK(condition, ...) \
  ((condition) ? void()                \
               : ::commpool::FailCheck(__FILE__, __LINE__, #condition __VA_OPT__(, ) __VA_ARGS__))

// The same in builds without NDEBUG, which are those of the sanitizers. It is for hot paths.
#ifdef NDEBUG
#define COMMPOOL_DCHECK(condition, ...) \
  COMMPOOL_CHECK(true || (condition)__VA_OPT__(, ) __VA_ARGS__)
#else
#define COMMPOOL_DCHECK COMMPOOL_CHECK
#endif
