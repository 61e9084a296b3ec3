// What the simulation charges. Times have only lower bounds, which no load on the machine can
// break.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <functional>

#include "tests/sim/sim_test.h"
#include "tests/support/ranks.h"
#include "tests/support/temp_dir.h"

namespace commpool::testing {
namespace {

constexpr std::size_t kMiB = 1 << 20;

double SecondsNow() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double SecondsOf(const std::function<void()>& work) {
  const double start = SecondsNow();
  work();
  return SecondsNow() - start;
}

// Pages that do not exist until they are touched.
class HostPages {
 public:
  explicit HostPages(std::size_t size, int fd = -1)
      : size_(size),
        data_(::mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0)) {}
  HostPages(const HostPages&) = delete;
  ~HostPages() {
    cuMemHostUnregister(data_);
    ::munmap(data_, size_);
  }

  char* data() const { return static_cast<char*>(data_); }
  void Pin() const { EXPECT_EQ(cuMemHostRegister(data_, size_, 0), CUDA_SUCCESS); }

  bool untouched() const {
    std::vector<unsigned char> resident(size_ / 4096);
    EXPECT_EQ(::mincore(data_, size_, resident.data()), 0);
    return std::ranges::count(resident, 0) == std::ssize(resident);
  }

 private:
  std::size_t size_;
  void* data_;
};

class SimulatedCosts : public SimTest {
 protected:
  void ToHost(std::size_t size = kMiB) const {
    cuMemcpyDtoHAsync(host_.data(), Address(memory_.data()), size, stream_.get());
  }

  void ToGpu(std::size_t size = kMiB) const {
    cuMemcpyHtoDAsync(Address(memory_.data()), host_.data(), size, stream_.get());
  }

  double SecondsOnStream(const std::function<void()>& queue) const {
    return SecondsOf([&] {
      queue();
      stream_.Synchronize();
    });
  }

  HostPages host_{kSize};
};

TEST_F(SimulatedCosts, OfPageableMemoryAreAShareOfTheLinksSpeed) {
  Set("COMMPOOL_SIM_COSTS", "to_gpu_speed=200MiB,to_host_speed=100MiB,pageable_to_host_share=0.5");
  EXPECT_GE(SecondsOnStream([&] { ToGpu(); }), 0.025);
  EXPECT_GE(SecondsOnStream([&] { ToHost(); }), 0.02);
  host_.Pin();
  EXPECT_GE(SecondsOnStream([&] { ToGpu(); }), 0.005);
  EXPECT_GE(SecondsOnStream([&] { ToHost(); }), 0.01);
}

TEST_F(SimulatedCosts, OfTheTwoDirectionsAddUpOnOneStream) {
  Set("COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND", "50MiB");
  host_.Pin();
  EXPECT_GE(SecondsOnStream([&] {
              ToGpu();
              ToHost();
            }),
            0.04);
}

// A long copy in one process is still under way when the other process has copied.
TEST_F(SimulatedCosts, OfOneDirectionRiseWhileAnotherProcessUsesTheOther) {
  const TempDir machine;
  const Environment slow = {
      {"COMMPOOL_SIM_MACHINE", machine.path()},
      {"COMMPOOL_SIM_COSTS", "to_host_speed=1,to_gpu_speed=100MiB,both_ways_to_gpu_share=0.1"}};
  EXPECT_THAT(RunRanks(2, slow,
                       [&](Rank& rank) {
                         host_.Pin();
                         if (rank.index() == 0) ToHost();
                         rank.Barrier();
                         if (rank.index() == 0) ::_exit(0);
                         EXPECT_GE(SecondsOnStream([&] { ToGpu(); }), 0.1);
                       }),
              ::testing::ElementsAre(0, 0));
}

TEST_F(SimulatedCosts, OfCopiesOnAndBetweenCardsHaveSpeedsOfTheirOwn) {
  Set("COMMPOOL_SIM_COSTS", "within_gpu_speed=100MiB,between_gpus_speed=25MiB");
  const DeviceMapping other(FindGpu(1), kSize);
  EXPECT_GE(SecondsOnStream([&] { stream_.Fill(memory_.data(), kMiB, 1); }), 0.01);
  EXPECT_GE(SecondsOnStream([&] { stream_.Copy(memory_.data() + kMiB, memory_.data(), kMiB); }),
            0.01);
  EXPECT_GE(SecondsOnStream([&] {
              cuMemcpyAsync(Address(other.data()), Address(memory_.data()), kMiB, stream_.get());
            }),
            0.04);
}

TEST_F(SimulatedCosts, OfEachCallForAChunkAreCharged) {
  constexpr double kLeast = 0.01;
  for (const char* form : {"_seconds=0.01", "_seconds_per_gib=5.12"}) {
    const auto expect_charge = [&](const char* name, const std::function<CUresult()>& call) {
      Set("COMMPOOL_SIM_COSTS", Cat(name, form));
      EXPECT_GE(SecondsOf([&] { EXPECT_EQ(call(), CUDA_SUCCESS); }), kLeast) << name << form;
    };
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    ASSERT_EQ(cuMemAddressReserve(&address, kSize, 0, 0, 0), CUDA_SUCCESS);
    expect_charge("create", [&] { return cuMemCreate(&handle, kSize, &properties, 0); });
    expect_charge("map", [&] { return cuMemMap(address, kSize, 0, handle, 0); });
    expect_charge("set_access", [&] { return cuMemSetAccess(address, kSize, &access, 1); });
    expect_charge("unmap", [&] { return cuMemUnmap(address, kSize); });
    expect_charge("release", [&] { return cuMemRelease(handle); });
    cuMemAddressFree(address, kSize);
  }
}

TEST_F(SimulatedCosts, OfARefusedCreateAreChargedAndMultipliedByTheSlowdown) {
  Set("COMMPOOL_SIM_COSTS", "refused_create_seconds=0.001");
  Set("COMMPOOL_SIM_SLOWDOWN", "20");
  const CUmemAllocationProp fabric{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                   .requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC,
                                   .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_GE(SecondsOf([&] { EXPECT_NE(cuMemCreate(&handle, kSize, &fabric, 0), CUDA_SUCCESS); }),
            0.02);
}

TEST_F(SimulatedCosts, AreNothingWithASlowdownOfZero) {
  Set("COMMPOOL_SIM_COSTS", "to_host_speed=1");
  Set("COMMPOOL_SIM_SLOWDOWN", "0");
  ToHost();
  cuStreamQuery(stream_.get());
  EXPECT_EQ(cuStreamQuery(stream_.get()), CUDA_SUCCESS);
}

// Whichever kind of pin is expected is the slow one, so the other kind would be too quick.
TEST_F(SimulatedCosts, OfAPinDependOnWhetherItsPagesExist) {
  Set("COMMPOOL_SIM_COSTS", "first_pin_speed=100MiB");
  EXPECT_GE(SecondsOf([&] { host_.Pin(); }), 0.02);
  Set("COMMPOOL_SIM_COSTS", "later_pin_speed=100MiB");
  const HostPages touched(kSize);
  std::fill_n(touched.data(), kSize, 1);
  EXPECT_GE(SecondsOf([&] { touched.Pin(); }), 0.02);
}

TEST_F(SimulatedCosts, OfAPinAreALaterOnesIfAnotherProcessHasPinnedThePages) {
  const TempDir machine;
  const Fd slab(::memfd_create("slab", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(slab.get(), kSize), 0);
  const Environment shared = {{"COMMPOOL_SIM_MACHINE", machine.path()},
                              {"SLAB", Cat("/proc/", ::getpid(), "/fd/", slab.get())}};
  EXPECT_THAT(RunRanks(2, shared,
                       [&](Rank& rank) {
                         const bool first = rank.index() == 0;
                         Set("COMMPOOL_SIM_COSTS",
                             first ? "first_pin_speed=50MiB" : "later_pin_speed=50MiB");
                         const Fd opened(::open(std::getenv("SLAB"), O_RDWR));
                         const HostPages pages(kSize, opened.get());
                         if (!first) rank.Barrier();
                         EXPECT_GE(SecondsOf([&] { pages.Pin(); }), 0.04);
                         if (first) rank.Barrier();
                         EXPECT_TRUE(pages.untouched());
                       }),
              ::testing::ElementsAre(0, 0));
}

TEST_F(SimulatedCosts, OfAHollowCopyAreChargedAndCountedThoughNoByteMoves) {
  stream_.Fill(memory_.data(), kSize, 7);
  Set("COMMPOOL_SIM_HOLLOW", "1");
  Set("COMMPOOL_SIM_COSTS", "to_host_speed=50MiB");
  const std::int64_t before = sim::Count("bytes_to_host");
  ToGpu();
  host_.Pin();
  stream_.Fill(memory_.data(), kMiB, 8);
  EXPECT_GE(SecondsOnStream([&] { ToHost(); }), 0.02);
  EXPECT_EQ(sim::Count("bytes_to_host") - before, kMiB);
  EXPECT_TRUE(host_.untouched());
  EXPECT_THAT(stream_.Read(memory_.data(), kMiB - 1), ::testing::Each(7));
}

TEST_F(SimulatedCosts, CountEveryByteOverTheLinkAndNoOther) {
  const std::int64_t to_gpu = sim::Count("bytes_to_gpu");
  const std::int64_t to_host = sim::Count("bytes_to_host");
  ToGpu(3);
  ToHost(5);
  stream_.Copy(memory_.data() + 8, memory_.data(), 8);
  stream_.Synchronize();
  host_.Pin();
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  ToGpu(100);
  cuStreamEndCapture(stream_.get(), &graph);
  cuGraphInstantiateWithFlags(&replay, graph, 0);
  for (int i = 0; i < 2; ++i) cuGraphLaunch(replay, stream_.get());
  stream_.Synchronize();
  EXPECT_EQ(sim::Count("bytes_to_gpu") - to_gpu, 203);
  EXPECT_EQ(sim::Count("bytes_to_host") - to_host, 5);
  cuGraphExecDestroy(replay);
  cuGraphDestroy(graph);
}

using SimulatedSettings = SimTest;

TEST_F(SimulatedSettings, TakeSizesWithUnits) {
  for (const auto& [text, expected] : {std::pair<const char*, std::size_t>{"256MiB", 256 * kMiB},
                                       {"1.5GiB", 1536 * kMiB},
                                       {"80GB", 80'000'000'000},
                                       {"1e9", 1'000'000'000},
                                       {"4096", 4096}}) {
    Set("COMMPOOL_SIM_GPU_BYTES", text);
    std::size_t bytes = 0;
    cuDeviceTotalMem(&bytes, 0);
    EXPECT_EQ(bytes, expected) << text;
  }
}

TEST_F(SimulatedSettings, EndTheProcessWithAMessageIfTheyAreBad) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto expect_rejected = [&](const char* name, const char* value, const char* message) {
    EXPECT_EXIT((Set(name, value), cuInit(0)), ::testing::ExitedWithCode(2), message);
  };
  expect_rejected("COMMPOOL_SIM_GPU_BYTES", "256MiBs", "GPU_BYTES must be a number of bytes");
  expect_rejected("COMMPOOL_SIM_CONTEXT_BYTES", "-1", "CONTEXT_BYTES must be a number of bytes");
  expect_rejected("COMMPOOL_SIM_SLOWDOWN", "nan", "SLOWDOWN must be a number");
  expect_rejected("COMMPOOL_SIM_SEED", "1.5", "SEED must be a whole number");
  expect_rejected("COMMPOOL_SIM_HOLLOW", "yes", "HOLLOW must be 0 or 1");
  expect_rejected("COMMPOOL_SIM_COSTS", "speed=1", "no cost \"speed\". The costs are to_gpu_speed");
  expect_rejected("COMMPOOL_SIM_COSTS", "map_seconds", "map_seconds in .* must be a number");
  expect_rejected("COMMPOOL_SIM_COSTS", "to_gpu_speed=0", "to_gpu_speed in .* more than 0");
}

}  // namespace
}  // namespace commpool::testing
