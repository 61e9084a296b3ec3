// The probe's questions about NCCL on one GPU.
#include <chrono>
#include <thread>

#include "tests/gpu/probe_tools.h"
#include "tests/support/nccl_communicator.h"
#include "tests/support/wait.h"

namespace commpool::probe {
namespace {

using testing::Nccl;
using testing::NcclCommunicator;

bool Logged(ncclResult_t result, const char* call) {
  if (result != ncclSuccess) Log("  ", call, " -> ", Nccl().ncclGetErrorString(result));
  return result == ncclSuccess;
}

enum class Window { kRefused, kNull, kRegistered };

const char* Name(Window window) {
  if (window == Window::kNull) return "null";
  return window == Window::kRefused ? "refused" : "registered";
}

Window RegisterWindow(const NcclCommunicator& communicator, std::byte* data) {
  ncclWindow_t window = nullptr;
  const ncclResult_t result = Nccl().ncclCommWindowRegister(communicator.get(), data, kSize,
                                                            &window, NCCL_WIN_COLL_SYMMETRIC);
  if (!Logged(result, "ncclCommWindowRegister")) return Window::kRefused;
  return window != nullptr ? Window::kRegistered : Window::kNull;
}

// If the memory is still in use once this process has let go of it, the window holds it.
void OneRankWindow() {
  int version = 0;
  Rely(Logged(Nccl().ncclGetVersion(&version), "ncclGetVersion"), "NCCL");
  Record("machine", "NCCL", Cat(version / 10000, '.', version / 100 % 100, '.', version % 100));
  UseContext();
  const std::int64_t before = SettledBytes();
  const NcclCommunicator communicator(UseContext(), testing::NewNcclId(), 0, 1);
  Record("sizes", "a process's first communicator, of one rank", UsedBytes() - before);
  const Handle handle = Create();
  std::byte* data = Map(handle);
  const Window window = RegisterWindow(communicator, data);
  Rely(window != Window::kRefused, "a window over new memory");
  Answer("a one-rank window", Name(window));
  if (window == Window::kNull) return;
  const std::int64_t registered = UsedBytes();
  Unmap(data);
  PROBE_MUST(cuMemRelease, handle);
  const bool freed = testing::WaitUntil(
      [&] { return UsedBytes() <= registered - static_cast<std::int64_t>(kSize); },
      testing::Seconds(0.5));
  Answer("a one-rank window retains its memory", !freed);
}

// One rank exports nothing, so a yes does not show that it would work among several.
void ImportedWindow() {
  const Child creator("creator");
  const NcclCommunicator communicator(UseContext(), testing::NewNcclId(), 0, 1);
  const Window window = RegisterWindow(communicator, Map(Import(creator.line().Receive().fd)));
  Answer("a one-rank window over imported memory", Name(window));
}

// The starter passes each rank's note to the other, so this is a barrier too.
std::string Swap(const std::string& mine) {
  Parent().Send(mine);
  return Parent().Receive().text;
}

ncclUniqueId SharedId(int rank) {
  ncclUniqueId id = rank == 0 ? testing::NewNcclId() : ncclUniqueId{};
  const std::string theirs = Swap({id.internal, sizeof id.internal});
  if (rank != 0) theirs.copy(id.internal, sizeof id.internal);
  return id;
}

void OneOfTwo(int rank) {
  constexpr std::size_t kCount = 1 << 16;
  constexpr int kRounds = 20;
  constexpr std::chrono::milliseconds kLateness(500);
  testing::PoseAsHost(rank);
  NcclCommunicator communicator(UseContext(), SharedId(rank), rank, 2);
  const testing::Stream stream(UseContext());
  std::byte* shard = Map(Create());
  std::byte* whole = shard + kSize / 2;

  Swap("ready");
  if (rank == 1) std::this_thread::sleep_for(kLateness);
  Window window{};
  const double waited = SecondsOf([&] { window = RegisterWindow(communicator, shard); });
  Rely(window != Window::kRefused, "asking for a two-rank window");

  stream.Write(shard, std::vector<float>(kCount, static_cast<float>(rank + 1)));
  communicator.AllGather(shard, whole, kCount, stream);
  const std::vector<float> gathered = stream.Read<float>(whole, 2 * kCount);
  Rely(gathered.front() == 1 && gathered.back() == 2, "a two-rank all-gather");
  const double took = SecondsOf([&] {
    for (int i = 0; i < kRounds; ++i) communicator.AllGather(shard, whole, kCount, stream);
    stream.Synchronize();
  });

  if (rank == 0) {
    Record("times", "an all-gather of 256 KiB each, by two ranks on one card", took / kRounds);
    Answer("a window of two ranks on one card", Name(window));
    Record("times", "asking for that window, with the other rank 0.5 s late", waited);
    communicator.AllGather(shard, whole, kCount, stream);
    const auto idle = [&] { return Cuda().cuStreamQuery(stream.get()) != CUDA_ERROR_NOT_READY; };
    Rely(!testing::WaitUntil(idle, testing::Seconds(0.2)), "a collective waiting for its peer");
    const double freed = SecondsOf([&] {
      communicator.Abort();
      Rely(testing::WaitUntil(idle, testing::Seconds(10)), "an abort freeing the stream");
    });
    PROBE_MUST(cuStreamQuery, stream.get());
    Record("times", "an abort, until the stream that waited for its peer is free", freed);
  }
  Swap("done");
}

void TwoRanks() {
  Child first("rank-0");
  Child second("rank-1");
  for (std::string note; note != "done";) {
    note = first.line().Receive().text;
    first.line().Send(second.line().Receive().text);
    second.line().Send(note);
  }
  Rely(first.Succeeds() && second.Succeeds(), "two ranks on one GPU");
}

}  // namespace

Roles NcclRoles() {
  return {{"window", OneRankWindow},
          {"imported-window", ImportedWindow, Kind::kMistake},
          {"two-ranks", TwoRanks},
          {"rank-0", [] { OneOfTwo(0); }, Kind::kHelper},
          {"rank-1", [] { OneOfTwo(1); }, Kind::kHelper}};
}

}  // namespace commpool::probe
