// The allocator for torch.cuda.MemPool, called as torch's CUDAPluggableAllocator calls it: with the
// device and the stream of the allocation, from whichever thread needs memory, and with no context.
#include <future>

#include "tests/contract/fixture.h"

namespace commpool::testing {
namespace {

constexpr std::size_t kSegment = 20 * kMiB;

class Segments : public Contract {
 protected:
  void SetUp() override { SKIP_UNLESS_GPU(); }

  const Context& context() { return trainer().device().context(); }
};

TEST_F(Segments, ComeFromTheirOwnGroupOnAnyThread) {
  const Stream stream(context());
  Group first = trainer().Open();
  Group second = trainer().Open();
  const commpool_allocator one = first.Allocator();
  const commpool_allocator other = second.Allocator();
  EXPECT_EQ(first.Allocator().allocate, one.allocate);

  auto backward = std::async(std::launch::async, other.allocate, kSegment, 0, stream.get());
  void* small = one.allocate(2 * kMiB, 0, stream.get());
  void* large = backward.get();
  EXPECT_EQ(first.stats().segment_bytes, 2 * kMiB);
  EXPECT_EQ(second.stats().segment_bytes, kSegment);
  EXPECT_EQ(daemon().LeasedBytes(), kSegment + 2 * kMiB);

  stream.Fill(large, kSegment, 5);
  stream.Copy(small, large, 2 * kMiB);
  std::async(std::launch::async, other.free, large, kSegment, 0, stream.get()).get();
  EXPECT_EQ(stream.Read(small, 1).front(), 5);
  one.free(small, 2 * kMiB, 0, stream.get());
  EXPECT_EQ(daemon().LeasedBytes(), 0);
}

TEST_F(Segments, ComeFromSeveralDevicesAtOnce) {
  if (GpuCount() < 2) GTEST_SKIP() << "needs two GPUs";
  std::vector<Group> groups;
  std::vector<void*> segments;
  for (const int device : {0, 1}) {
    groups.push_back(trainer().session().OpenGroup({.name = "g", .device = Cat("cuda:", device)}));
    EXPECT_EQ(groups.back().Allocator().allocate(kSegment, 1 - device, nullptr), nullptr);
    segments.push_back(groups.back().Allocator().allocate(kSegment, device, nullptr));
    EXPECT_EQ(daemon().LeasedBytes(FindGpu(device).uuid), kSegment);
  }
  for (const int device : {0, 1}) {
    groups[device].Allocator().free(segments[device], kSegment, device, nullptr);
  }
}

TEST_F(Segments, AreRegisteredByTheirUserAndNeverByTheGroup) {
  InTwoRanks([](Trainer& trainer) {
    Group group = trainer.Open(Registration::kSymmetric);
    const NcclCommunicator& nccl = *trainer.Connect(group);
    const Context& context = trainer.device().context();
    const int device = context.gpu().device;
    const Stream stream(context);
    const commpool_allocator allocator = group.Allocator();
    auto* data = static_cast<float*>(allocator.allocate(kSegment, device, stream.get()));
    group.MarkStep();
    EXPECT_EQ(group.stats().registrations, 0);

    const Context::Scope scope(context);
    ncclWindow_t window = nullptr;
    ASSERT_EQ(
        Nccl().ncclCommWindowRegister(nccl.get(), data, kSegment, &window, NCCL_WIN_COLL_SYMMETRIC),
        ncclSuccess);
    stream.Write(data + trainer.index(), std::vector{static_cast<float>(trainer.index() + 1)});
    nccl.AllGather(data + trainer.index(), data, 1, stream);
    EXPECT_EQ(stream.Read<float>(data, 2), (std::vector<float>{1, 2}));
    trainer.rank().Barrier();
    EXPECT_EQ(Nccl().ncclCommWindowDeregister(nccl.get(), window), ncclSuccess);
    trainer.rank().Barrier();
    allocator.free(data, kSegment, device, stream.get());
    group.Close();
  });
}

TEST_F(Segments, AreNullWhenThePoolIsFullOrTheGroupIsGoneAndOutliveIt) {
  StartDaemon({"--gpu-limit", "32MiB"});
  std::optional<Group> group = trainer().Open();
  const commpool_allocator allocator = group->Allocator();
  void* segment = allocator.allocate(kSegment, 0, nullptr);
  EXPECT_EQ(allocator.allocate(kSegment, 0, nullptr), nullptr);
  group.reset();
  EXPECT_EQ(allocator.allocate(kMiB, 0, nullptr), nullptr);
  EXPECT_EQ(daemon().LeasedBytes(), kSegment);
  allocator.free(segment, kSegment, 0, nullptr);
  EXPECT_EQ(daemon().LeasedBytes(), 0);
}

}  // namespace
}  // namespace commpool::testing
