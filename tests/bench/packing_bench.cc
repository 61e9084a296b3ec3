// Plans made-up steps in a dry run: how tightly they pack, and how long the planning takes.
#include <algorithm>
#include <ctime>
#include <map>
#include <sstream>

#include "tests/bench/bench.h"
#include "tests/bench/script.h"
#include "tests/client/plan/problems.h"

namespace commpool::bench {
namespace {

using problems::Construction;
using problems::Problem;

// The finest there is: some of these steps are smaller than one 2 MiB slab.
constexpr Bytes kGranularity = 512;

Script ScriptOf(const Problem& problem) {
  Script script;
  std::map<std::uint32_t, Script::Event> by_time;
  for (const client::PackItem& item : problem) {
    const client::Lifetime life = item.lifetimes.front();
    by_time[life.begin] = {Script::Op::kAcquire, script.buffers, item.size};
    by_time[life.end] = {Script::Op::kRelease, script.buffers++};
  }
  Require(by_time.size() == 2 * problem.size(), "two events of a step share a tick");
  for (const auto& [time, event] : by_time) script.events.push_back(event);
  return script;
}

// Times the boundary after a first step. A second step then shows what the plan reserves.
void PlanStep(benchmark::State& state, const Problem& problem) {
  const Script script = ScriptOf(problem);
  std::vector<Buffer> handles(script.buffers);
  while (state.KeepRunning()) {
    GroupAllocator allocator{Group::DryRun(kGranularity)};
    Replay(script, allocator, handles);
    const std::clock_t start = std::clock();
    allocator.MarkStep();
    state.SetIterationTime(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    Replay(script, allocator, handles);
    const Stats stats = allocator.group.stats();
    Require(stats.planned_acquires == script.buffers, "the second step left the plan");
    state.counters["reserved"] = static_cast<double>(stats.reserved_bytes);
    state.counters["live"] = static_cast<double>(stats.peak_live_bytes);
  }
}

void Add(const char* family, const Construction& construction, std::size_t count, int seed) {
  std::ostringstream name;
  name << family << '/' << construction.name << '/' << count << '/' << seed;
  const auto loop = [=](benchmark::State& state) {
    PlanStep(state, construction.make(count, seed));
  };
  benchmark::RegisterBenchmark(name.str().c_str(), loop)->UseManualTime()->Iterations(1);
}

// A unit of FSDP2 asks for three buffers in a step.
Problem Sharded(std::size_t count, std::uint64_t seed) {
  return problems::ShardedStep(count / 3, /*prefetch=*/1, seed);
}

void Run(const Arguments& arguments) {
  // Far from the seeds of the planner's tests, so that these are steps it was not tuned on.
  constexpr int kFirstSeed = 1'000'000;
  const int seeds = std::stoi(arguments[0]);
  std::vector<Construction> all{{"Sharded", Sharded}};
  for (const Construction& construction : problems::PerfectConstructions()) {
    for (int i = 0; i < seeds; ++i) {
      Add("pack", construction, 150 + 300 * i / std::max(seeds - 1, 1), kFirstSeed + i);
    }
    all.push_back(construction);
  }
  std::ranges::copy(problems::RandomConstructions(), std::back_inserter(all));
  for (const Construction& construction : all) {
    for (const std::size_t count : {1000, 10000}) Add("plan", construction, count, kFirstSeed);
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace
}  // namespace commpool::bench

int main(int argc, char** argv) {
  return commpool::bench::Main(argc, argv, {"SEEDS"}, commpool::bench::Run);
}
