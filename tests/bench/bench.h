// What the benchmark programs share. Each takes Google Benchmark's flags, then its own arguments.
#pragma once

#include <benchmark/benchmark.h>

#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include "common/failure.h"

namespace commpool::bench {

using Arguments = std::vector<std::string>;

// Ends the program if a benchmark did not measure what its name says.
template <typename... Parts>
void Require(bool holds, const Parts&... otherwise) {
  if (!holds) throw Failure(Code::kInternal, otherwise...);
}

double SecondsOf(auto work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Adds a benchmark whose `once` returns the seconds that count, leaving out its own preparation.
benchmark::internal::Benchmark* AddTimed(const std::string& name, auto once) {
  const auto loop = [once](benchmark::State& state) {
    while (state.KeepRunning()) state.SetIterationTime(once());
  };
  return benchmark::RegisterBenchmark(name.c_str(), loop)->UseManualTime();
}

// `run` gets one argument for each word of `usage`. It adds its benchmarks and runs them.
inline int Main(int argc, char** argv, const Arguments& usage, void (*run)(const Arguments&)) {
  benchmark::Initialize(&argc, argv);
  try {
    const Arguments arguments(argv + 1, argv + argc);
    if (arguments.size() == usage.size()) {
      run(arguments);
      return 0;
    }
    std::fprintf(stderr, "usage: %s [--benchmark_...]", argv[0]);
    for (const std::string& word : usage) std::fprintf(stderr, " %s", word.c_str());
    std::fputc('\n', stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
  }
  return 1;
}

}  // namespace commpool::bench
