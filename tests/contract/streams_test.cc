// Reuse of GPU memory across streams.
#include <algorithm>
#include <array>
#include <random>
#include <thread>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

// How the library learns of the stream that still uses a buffer when it is released.
enum class Told { kByAcquire, kByRelease, kByRecordStream };
enum class Source { kLooseSlab, kReservedSlab, kPlan };

class Streams : public Contract {
 protected:
  static constexpr std::uint64_t kSize = 2 * kMiB;

  void SetUp() override { SKIP_UNLESS_GPU(); }

  const Context& context() { return trainer().device().context(); }

  // Keeps a real stream busy, so that another could overtake it. A simulated one is always late.
  void Delay(const Stream& stream) {
    if (OnSim()) return;
    const Context::Scope scope(context());
    const auto busy = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
    CheckCuda(MoreCuda().cuLaunchHostFunc(stream.get(), busy, nullptr), "cuLaunchHostFunc");
  }

  // Uses three streams at random within one slab. Returns whether each byte ends up as its latest
  // buffer left it.
  bool LatestWritesSurviveRandomReuse() {
    const std::array<Stream, 3> streams{Stream(context()), Stream(context()), Stream(context())};
    Group group = trainer().Open();
    group.Reserve(kSize);
    void* slab = group.Acquire(kSize).data();
    streams[0].Fill(slab, kSize, 0);
    streams[0].Synchronize();
    Delay(streams[1]);

    std::vector<std::uint8_t> expected(kSize);
    std::mt19937 random(1);
    std::array<Buffer, 8> live;
    for (int turn = 0; turn < 2000; ++turn) {
      const Stream& stream = streams[random() % streams.size()];
      Buffer& buffer = live[random() % live.size()];
      buffer.Release();
      buffer = group.Acquire(1 + random() % (32 << 10), stream.get());
      const auto value = static_cast<std::uint8_t>(1 + turn % 255);
      stream.Fill(buffer.data(), buffer.size(), value);
      std::fill_n(&expected.at(buffer.offset()), buffer.size(), value);
    }
    for (const Stream& stream : streams) stream.Synchronize();
    return streams[0].Read(slab, kSize) == expected;
  }
};

TEST_F(Streams, TheNextUserWaitsForTheEndOfUseAndForNothingLater) {
  const Stream first(context());
  const Stream second(context());
  Group group = trainer().Open();
  group.Reserve(kSize);
  const Context::Scope scope(context());
  const DeviceMapping elsewhere(context().gpu(), kSize);
  // A stream records events only once the library has seen another reuse its memory.
  for (const bool streams_have_met : {false, true}) {
    Buffer buffer = group.Acquire(kSize, first.get());
    Delay(first);
    first.Fill(buffer.data(), kSize, 1);
    buffer.EndUse(first.get());
    first.Fill(elsewhere.data(), kSize, 1);
    buffer.Release();

    buffer = group.Acquire(kSize, second.get());
    second.Fill(buffer.data(), kSize, 2);
    second.Synchronize();
    if (OnSim() && streams_have_met) {
      EXPECT_GT(sim::Count("queued"), 0);
    }
    EXPECT_EQ(first.Read(buffer.data(), 1).front(), 2);
  }
}

class Reuse : public Streams, public ::testing::WithParamInterface<std::tuple<Told, Source>> {
 protected:
  static constexpr std::uint8_t kOld = 1;
  static constexpr std::uint8_t kNew = 2;

  // A slow stream writes kOld to a buffer, and the memory's next user writes kNew on another
  // stream. Returns what is there once both are done. The second time is the same, but then the
  // library has seen these streams meet.
  std::array<std::uint8_t, 2> Outcomes() {
    const auto [told, source] = GetParam();
    const Stream slow(context());
    const Stream idle(context());
    const Stream next(context());
    Group group = trainer().Open();
    if (source == Source::kReservedSlab) group.Reserve(kSize);
    if (source == Source::kPlan) {
      for (int i = 0; i < 4; ++i) group.Acquire(kSize, idle.get()).Release();
      group.MarkStep();
    }
    std::array<std::uint8_t, 2> outcomes{};
    for (std::uint8_t& outcome : outcomes) {
      Buffer first = group.Acquire(kSize, (told == Told::kByAcquire ? slow : idle).get());
      void* memory = first.data();
      if (told == Told::kByRecordStream) first.RecordStream(slow.get());
      Delay(slow);
      slow.Fill(memory, kSize, kOld);
      first.Release((told == Told::kByRelease ? slow : idle).get());

      const Buffer second = group.Acquire(kSize, next.get());
      EXPECT_EQ(second.data(), memory) << "the memory was not reused, so this shows nothing";
      next.Fill(memory, kSize, kNew);
      next.Synchronize();
      slow.Synchronize();
      outcome = next.Read(memory, 1)[0];
    }
    EXPECT_EQ(group.stats().planned_acquires, source == Source::kPlan ? 4 : 0);
    return outcomes;
  }
};

TEST_P(Reuse, WaitsForTheEarlierUser) { EXPECT_THAT(Outcomes(), ::testing::Each(kNew)); }

// Shows that the test above can fail, and that the wait is what makes it pass.
TEST_P(Reuse, CorruptsDataIfTheDriverDropsTheWait) {
  SKIP_UNLESS_SIM();
  sim::Drop("cuStreamWaitEvent");
  EXPECT_THAT(Outcomes(), ::testing::Each(kOld));
}

std::string ReuseName(const ::testing::TestParamInfo<Reuse::ParamType>& info) {
  constexpr std::array kTold{"AcquireStream", "ReleaseStream", "RecordedStream"};
  constexpr std::array kSource{"InALooseSlab", "InAReservedSlab", "InAPlan"};
  return Cat(kTold.at(static_cast<int>(std::get<Told>(info.param))),
             kSource.at(static_cast<int>(std::get<Source>(info.param))));
}

INSTANTIATE_TEST_SUITE_P(
    , Reuse,
    ::testing::Combine(::testing::Values(Told::kByAcquire, Told::kByRelease, Told::kByRecordStream),
                       ::testing::Values(Source::kLooseSlab, Source::kReservedSlab, Source::kPlan)),
    ReuseName);

TEST_F(Streams, KeepEveryBytesWritesInOrderUnderRandomReuse) {
  EXPECT_TRUE(LatestWritesSurviveRandomReuse());
}

TEST_F(Streams, LoseWritesUnderRandomReuseIfTheDriverDropsTheWaits) {
  SKIP_UNLESS_SIM();
  sim::Drop("cuStreamWaitEvent");
  EXPECT_FALSE(LatestWritesSurviveRandomReuse());
}

TEST_F(Streams, NeedNoEventsWhenThereIsOnlyOne) {
  SKIP_UNLESS_SIM();
  const auto event_calls = [] {
    return sim::Count("cuEventCreate") + sim::Count("cuEventRecord") +
           sim::Count("cuStreamWaitEvent");
  };
  Group group = trainer().Open();
  group.Reserve(kSize);
  const std::int64_t before = event_calls();
  for (int i = 0; i < 100; ++i) trainer().device().Fill(trainer().Acquire(group, kMiB), 1);
  EXPECT_EQ(event_calls(), before);
}

TEST_F(Streams, AreNotWaitedForByTheHostAtAcquireOrRelease) {
  SKIP_UNLESS_SIM();
  const Stream other(context());
  Group group = trainer().Open();
  group.Reserve(kSize);
  trainer().device().Fill(trainer().Acquire(group, kSize), 1);
  const std::int64_t queued = sim::Count("queued");
  group.Acquire(kSize, other.get()).Release();
  EXPECT_GT(queued, 0);
  EXPECT_GT(sim::Count("queued"), queued);
}

// The simulated driver objects to unmapping under queued work. A real one would fault.
TEST_F(Streams, FinishBeforeTheirSlabLeavesTheProcess) {
  const Stream& stream = trainer().device().stream();
  const DeviceMapping copy(context().gpu(), kSize);
  Group group = trainer().Open();
  {
    const Buffer buffer = trainer().Acquire(group, kSize);
    Delay(stream);
    stream.Fill(buffer.data(), kSize, 5);
    stream.Copy(copy.data(), buffer.data(), kSize);
  }
  group.Trim();
  EXPECT_EQ(group.stats().slabs, 0);
  EXPECT_THAT(Stream(context()).Read(copy.data(), 4096), ::testing::Each(5));
}

}  // namespace
}  // namespace commpool::testing
