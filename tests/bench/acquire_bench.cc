// Replays a trace on a planned group, on a group with a reserved slab, and on tcmalloc.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <sstream>

#include "tests/bench/bench.h"
#include "tests/bench/script.h"

namespace commpool::bench {
namespace {

struct Trace {
  Script script;
  Bytes peak_live = 0;
};

// Reads the events that a pool sees, from a file as commpool.trace writes it.
Trace ReadTrace(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  Require(std::getline(file, line) && line.starts_with("op,id,bytes,kind"), path, " is no trace");
  Trace trace;
  std::vector<Script::Event>& events = trace.script.events;
  std::map<std::string, std::uint32_t> live;
  Bytes live_bytes = 0;
  while (std::getline(file, line)) {
    std::array<std::string, 4> cells;
    std::istringstream row(line);
    for (std::string& cell : cells) std::getline(row, cell, ',');
    const auto& [op, id, bytes, kind] = cells;
    const Bytes size = std::stoull(bytes);
    if (op == "step") events.push_back({Script::Op::kMarkStep});
    if (size == 0 || kind == "rs_out") continue;
    if (op == "alloc") {
      live[id] = trace.script.buffers++;
      events.push_back({Script::Op::kAcquire, live[id], size});
      live_bytes += size;
      trace.peak_live = std::max(trace.peak_live, live_bytes);
    } else {
      events.push_back({Script::Op::kRelease, live.at(id)});
      live.erase(id);
      live_bytes -= size;
    }
  }
  Require(live.empty(), path, " leaves buffers live, so it cannot be repeated");
  return trace;
}

// Loaded locally: linking it would replace malloc for libcommpool too.
class Tcmalloc {
 public:
  using Handle = void*;

  Tcmalloc() {
    void* library = ::dlopen("libtcmalloc_minimal.so.4", RTLD_NOW | RTLD_LOCAL);
    Require(library != nullptr, "cannot load tcmalloc: install libgoogle-perftools-dev");
    malloc_ = reinterpret_cast<decltype(malloc_)>(::dlsym(library, "tc_malloc"));
    free_ = reinterpret_cast<decltype(free_)>(::dlsym(library, "tc_free"));
  }

  void* Acquire(Bytes size) const {
    void* data = malloc_(size);
    Require(data != nullptr, "tcmalloc is out of memory");
    return data;
  }
  void Release(void* data) const { free_(data); }
  static void MarkStep() {}

 private:
  void* (*malloc_)(std::size_t);
  void (*free_)(void*);
};

// Replays the script once to warm the allocator up, and adds a benchmark that replays it again.
template <typename Allocator>
void Add(const char* name, const Script& script, Allocator& allocator) {
  const auto handles = std::make_shared<std::vector<typename Allocator::Handle>>(script.buffers);
  Replay(script, allocator, *handles);
  const auto loop = [&script, &allocator, handles](benchmark::State& state) {
    while (state.KeepRunningBatch(script.buffers)) Replay(script, allocator, *handles);
  };
  benchmark::RegisterBenchmark(name, loop)->UseRealTime();
}

void Run(const Arguments& arguments) {
  Session session = Session::Connect(arguments[0]);
  const Trace trace = ReadTrace(arguments[1]);
  GroupAllocator planned{session.OpenGroup({.name = "planned"})};
  Add("planned", trace.script, planned);
  GroupAllocator reserved{session.OpenGroup({.name = "reserved"})};
  reserved.group.Reserve(trace.peak_live * 3 / 2);  // Best fit leaves holes.
  Add("reserved", trace.script, reserved);
  Tcmalloc tcmalloc;
  Add("tcmalloc", trace.script, tcmalloc);

  const Stats before = planned.group.stats();
  benchmark::RunSpecifiedBenchmarks();
  const Stats after = planned.group.stats();
  Require(after.acquires - before.acquires == after.planned_acquires - before.planned_acquires,
          "some acquires left the plan");
  Require(reserved.group.stats().departures == 0, "some acquires left the reserved slab");
}

}  // namespace
}  // namespace commpool::bench

int main(int argc, char** argv) {
  return commpool::bench::Main(argc, argv, {"DIR", "TRACE"}, commpool::bench::Run);
}
