// What takes room on a card, as the driver and NVML report it.
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <map>
#include <optional>

#include "tests/sim/sim_test.h"
#include "tests/support/nccl_communicator.h"
#include "tests/support/ranks.h"
#include "tests/support/temp_dir.h"

// NVML's structs are given as words, so that their layout is checked too.
extern "C" {
int nvmlInit_v2();
int nvmlDeviceGetHandleByIndex_v2(unsigned int index, void** device);
int nvmlDeviceGetMemoryInfo(void* device, std::uint64_t* memory);
int nvmlDeviceGetMemoryInfo_v2(void* device, std::uint64_t* memory);
int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count, std::uint64_t* infos);
int nvmlDeviceGetComputeRunningProcesses_v3(void* device, unsigned* count, std::uint64_t* infos);
}

namespace commpool::testing {
namespace {

class SimulatedCard : public SimTest {
 protected:
  static constexpr std::size_t kCard = 64 << 20;

  // On a machine of their own. Each has the fixture's context and kSize bytes on card 0.
  static void InRanks(int size, const std::function<void(Rank&)>& body) {
    const TempDir machine;
    const Environment own = {{"COMMPOOL_SIM_MACHINE", machine.path()},
                             {"COMMPOOL_SIM_GPU_BYTES", Cat(kCard)}};
    EXPECT_THAT(RunRanks(size, own, body), ::testing::Each(0));
  }

  static void* Card(int index) {
    void* device = nullptr;
    nvmlInit_v2();
    nvmlDeviceGetHandleByIndex_v2(index, &device);
    return device;
  }

  static std::size_t Used(int card = 0) {
    std::array<std::uint64_t, 3> total_free_used{};
    EXPECT_EQ(nvmlDeviceGetMemoryInfo(Card(card), total_free_used.data()), 0);
    return total_free_used[2];
  }
};

TEST_F(SimulatedCard, GivesAContextItsRoomWhileItLives) {
  InRanks(1, [&](Rank&) {
    Set("COMMPOOL_SIM_CONTEXT_BYTES", "65MiB");
    CUcontext refused = nullptr;
    EXPECT_EQ(cuDevicePrimaryCtxRetain(&refused, 1), CUDA_ERROR_OUT_OF_MEMORY);
    Set("COMMPOOL_SIM_CONTEXT_BYTES", "40MiB");
    {
      const Context context(1);
      const Context same(1);
      const Context::Scope scope(context);
      std::size_t free = 0;
      std::size_t total = 0;
      cuMemGetInfo(&free, &total);
      EXPECT_EQ(total - free, 40 << 20);
      EXPECT_EQ(Used(1), 40 << 20);
    }
    EXPECT_EQ(Used(1), 0);
  });
}

TEST_F(SimulatedCard, GivesACommunicatorItsRoomWhileItLives) {
  InRanks(1, [&](Rank&) {
    Set("COMMPOOL_SIM_COMMUNICATOR_BYTES", "40MiB");
    ncclComm_t first = nullptr;
    ncclComm_t second = nullptr;
    EXPECT_EQ(ncclCommInitRank(&first, 1, NewNcclId(), 0), ncclSuccess);
    EXPECT_EQ(Used(), kSize + (40 << 20));
    EXPECT_EQ(ncclCommInitRank(&second, 1, NewNcclId(), 0), ncclUnhandledCudaError);
    EXPECT_EQ(ncclCommDestroy(first), ncclSuccess);
    EXPECT_EQ(Used(), kSize);
  });
}

TEST_F(SimulatedCard, GetsMemoryBackThoughAForkedChildLivesOn) {
  InRanks(1, [&](Rank&) {
    std::optional<DeviceMapping> more(std::in_place, gpu(), 4 * kSize);
    const pid_t child = ::fork();
    if (child == 0) ::_exit(::raise(SIGSTOP));
    ::waitpid(child, nullptr, WUNTRACED);
    EXPECT_EQ(Used(), 5 * kSize);
    more.reset();
    EXPECT_EQ(Used(), kSize);
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
  });
}

TEST_F(SimulatedCard, CountsSharedMemoryOnceAndForTheProcessThatMadeIt) {
  InRanks(2, [&](Rank& rank) {
    CUdeviceptr shared = 0;
    CUipcMemHandle handle{};
    if (rank.index() == 1) {
      cuMemAlloc(&shared, 3 * kSize);
      cuIpcGetMemHandle(&handle, shared);
    }
    handle = rank.Gather(handle)[1];
    if (rank.index() == 0) {
      EXPECT_EQ(cuIpcOpenMemHandle(&shared, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), 0);
    }
    const std::vector<pid_t> pids = rank.Gather(::getpid());

    std::array<std::uint64_t, 5> memory{};
    EXPECT_EQ(nvmlDeviceGetMemoryInfo_v2(Card(0), memory.data()), 25);  // The wrong version.
    memory[0] = 0x02000028;
    EXPECT_EQ(nvmlDeviceGetMemoryInfo_v2(Card(0), memory.data()), 0);
    EXPECT_THAT(std::span(memory).subspan(1),
                ::testing::ElementsAre(kCard, 0, kCard - 5 * kSize, 5 * kSize));

    for (const auto& [list, words] : {std::pair(&nvmlDeviceGetComputeRunningProcesses, 2),
                                      std::pair(&nvmlDeviceGetComputeRunningProcesses_v3, 3)}) {
      unsigned count = 0;
      EXPECT_EQ(list(Card(1), &count, nullptr), 0);
      EXPECT_EQ(list(Card(0), &count, nullptr), 7);  // Too little room.
      ASSERT_EQ(count, 2);
      std::vector<std::uint64_t> infos(count * words);
      EXPECT_EQ(list(Card(0), &count, infos.data()), 0);
      using ByPid = std::map<pid_t, std::uint64_t>;
      EXPECT_EQ(ByPid({{infos[0], infos[1]}, {infos[words], infos[words + 1]}}),
                ByPid({{pids[0], kSize}, {pids[1], 4 * kSize}}));
    }
    rank.Barrier();
  });
}

}  // namespace
}  // namespace commpool::testing
