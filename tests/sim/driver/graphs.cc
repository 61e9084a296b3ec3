// Launching graphs. Only a graph's edges order its nodes, so a missing edge corrupts data.
#include <map>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/streams.h"

namespace commpool::sim {
namespace {

struct Executable {
  Graph graph;
  Marker last_launch;  // Launches of one graph never overlap.
};

std::map<CUgraphExec, Executable>& Executables() {
  return Immortal<std::map<CUgraphExec, Executable>>();
}

Executable& ExecutableOf(CUgraphExec handle) {
  Require(Executables().contains(handle), CUDA_ERROR_INVALID_VALUE, "no such executable graph");
  return Executables().at(handle);
}

}  // namespace

extern "C" {

CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph,
                                     unsigned long long /*flags*/) {
  return EnterCuda(__func__, [&] {
    *phGraphExec =
        Executables().emplace(NewHandle<CUgraphExec>(), Executable{GraphOf(hGraph)}).first->first;
  });
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  return EnterCuda(__func__, [&] {
    Executable& executable = ExecutableOf(hGraphExec);
    Stream& stream = StreamOf(hStream);
    RequireNotCapturing(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    const Marker start = Submit(stream, Work{.after = {executable.last_launch}});
    std::map<const void*, std::shared_ptr<Queue>> queues;
    std::vector<Marker> ends;
    for (const Graph::Node& node : executable.graph.nodes) {
      std::shared_ptr<Queue>& queue = queues[node.stream];
      if (!queue) queue = std::make_shared<Queue>();
      Work work = node.launch();
      work.after.push_back(start);
      for (const std::size_t earlier : node.after) work.after.push_back(ends[earlier]);
      ends.push_back(Push(queue, std::move(work)));
    }
    Work join;
    for (const auto& [captured_on, queue] : queues) join.after.push_back(EndOf(queue));
    executable.last_launch = Submit(stream, std::move(join));
  });
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  Graph destroyed;  // Its user objects end once the lock is free.
  return EnterCuda(__func__, [&] {
    destroyed = std::move(ExecutableOf(hGraphExec).graph);
    Executables().erase(hGraphExec);
  });
}

}  // extern "C"
}  // namespace commpool::sim
