// Buffers in CUDA graphs. The fixture fails a test in which anything illegal was called.
#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

class Graphs : public Contract {
 protected:
  void SetUp() override { SKIP_UNLESS_GPU(); }

  const Context& context() { return trainer().device().context(); }

  // Ending the capture fails if anything in `work` has invalidated it.
  void Capture(const Stream& stream, const std::function<void()>& work) {
    const Context::Scope scope(context());
    CheckCuda(MoreCuda().cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL),
              "begin");
    work();
    CUgraph graph = nullptr;
    ASSERT_EQ(MoreCuda().cuStreamEndCapture(stream.get(), &graph), CUDA_SUCCESS);
    MoreCuda().cuGraphDestroy(graph);
  }
};

TEST_F(Graphs, KeepTheirBuffersUntilUnpinned) {
  const Stream stream(context());
  Group group = trainer().Open();
  group.Reserve(4 * kMiB);
  Buffer earlier = group.Acquire(kMiB, stream.get());
  Buffer kept;
  Capture(stream, [&] {
    kept = group.Acquire(kMiB, stream.get());
    stream.Fill(group.Acquire(kMiB, stream.get()).data(), kMiB, 1);
    stream.Fill(earlier.data(), kMiB, 2);
    earlier.Release();
  });
  kept.Release();
  group.MarkStep();
  group.Trim();
  EXPECT_EQ(group.stats().pinned_buffers, 3);
  EXPECT_EQ(group.Acquire(kMiB, stream.get()).offset(), 3 * kMiB);

  group.Unpin(stream.get());
  EXPECT_EQ(group.stats().live_buffers, 0);
  EXPECT_EQ(group.Acquire(4 * kMiB, stream.get()).slab(), 1);
}

TEST_F(Graphs, ReuseMemoryAsThePlanDoesAndThenKeepItsSlab) {
  const Stream stream(context());
  Group group = trainer().Open();
  const auto step = [&] {
    for (int i = 0; i < 10; ++i) {
      stream.Fill(group.Acquire(2 * kMiB, stream.get()).data(), kMiB, 1);
    }
    group.MarkStep();
  };
  step();
  Capture(stream, [&] {
    step();
    step();
  });
  EXPECT_EQ(group.stats().reserved_bytes, 2 * kMiB);
  step();
  EXPECT_EQ(group.stats().reserved_bytes, 4 * kMiB) << "the graph's slab is for it alone";
  group.Unpin(stream.get());
  group.MarkStep();
  EXPECT_EQ(group.stats().reserved_bytes, 2 * kMiB);
}

TEST_F(Graphs, LeaseMapAndRegisterNothingWhileCapturing) {
  const Stream stream(context());
  Group group = trainer().Open();
  trainer().Connect(group);
  group.Acquire(kMiB, stream.get()).Release();
  const Stats before = group.stats();
  Capture(stream, [&] {
    const auto refused = FailsWith(COMMPOOL_UNSUPPORTED, "capturing");
    EXPECT_THAT([&] { std::ignore = group.Acquire(8 * kMiB, stream.get()); }, refused);
    EXPECT_THAT([&] { group.Reserve(kMiB); }, refused);
    EXPECT_THAT([&] { group.Trim(); }, refused);
    EXPECT_THAT([&] { group.Unpin(stream.get()); }, refused);
    EXPECT_THAT([&] { group.Close(); }, refused);
    group.MarkStep();
  });
  EXPECT_EQ(group.stats().daemon_calls, before.daemon_calls);
  EXPECT_EQ(group.stats().steps, 0);
  group.MarkStep();
  EXPECT_EQ(group.stats().registrations, 1);
  group.Close();
}

TEST_F(Graphs, GetABufferOnlyOnceItsEarlierUserHasFinished) {
  const Stream stream(context());
  const Stream other(context());
  Group group = trainer().Open();
  group.Reserve(2 * kMiB);
  other.Fill(group.Acquire(kMiB, other.get()).data(), kMiB, 7);
  void* data = nullptr;
  Capture(stream, [&] { data = group.Acquire(kMiB, stream.get()).data(); });
  EXPECT_EQ(stream.Read(data, 1).front(), 7);
  group.Close();
}

TEST_F(Graphs, DoNotStopAnotherStreamFromLeasing) {
  const Stream stream(context());
  const Stream other(context());
  Group group = trainer().Open();
  group.Acquire(4 * kMiB, other.get()).Release();
  Capture(stream, [&] { group.Acquire(8 * kMiB, other.get()).Release(); });
  EXPECT_EQ(group.stats().reserved_bytes, 8 * kMiB);
}

TEST_F(Graphs, KeepTheirSlabThroughAnAbandonAndItIsNeverReused) {
  const Stream stream(context());
  Group group = trainer().Open(Registration::kNone);
  group.Reserve(2 * kMiB);
  Capture(stream, [&] { group.Acquire(kMiB, stream.get()).Release(); });
  group.Abandon();
  EXPECT_EQ(daemon().LeasedBytes(), 2 * kMiB);
  group.Unpin(stream.get());
  EXPECT_EQ(daemon().LeasedBytes(), 0);
  // A slab that is kept warm would stay idle for longer than this waits.
  EXPECT_TRUE(WaitUntil(
      [&] { return daemon().Ctl({"status"}).find("2.0 MiB") == std::string::npos; }, Seconds(10)));
}

}  // namespace
}  // namespace commpool::testing
