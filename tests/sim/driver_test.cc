// Each rule of the simulated driver fires. A simulation that let these pass would prove nothing.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <thread>

#include "tests/sim/sim_test.h"
#include "tests/support/ranks.h"

namespace commpool::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

using SimulatedMemory = SimTest;

TEST_F(SimulatedMemory, FaultsWhenTheHostTouchesIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(*static_cast<volatile std::byte*>(memory_.data()) = std::byte{1}, "");
}

TEST_F(SimulatedMemory, IsSharedWithAnotherProcessThroughAnFd) {
  const Fd fd = GpuAllocation::Retain(memory_.data()).Export();
  EXPECT_THAT(RunRanks(1, {{"EXPORTED_FD", Cat("/proc/", ::getpid(), "/fd/", fd.get())}},
                       [&](Rank&) {
                         const Fd opened(::open(std::getenv("EXPORTED_FD"), O_RDWR));
                         const DeviceMapping theirs(gpu(), GpuAllocation::Import(opened.get()),
                                                    kSize);
                         stream_.Fill(theirs.data(), kSize, 7);
                         stream_.Synchronize();
                       }),
              ElementsAre(0));
  EXPECT_THAT(stream_.Read(memory_.data(), kSize), Each(7));
}

TEST_F(SimulatedMemory, IsExportedAgainAfterAnImportOnlyIfThatIsSwitchedOn) {
  const GpuAllocation imported =
      GpuAllocation::Import(GpuAllocation::Create(gpu(), kSize).Export().get());
  ::setenv("COMMPOOL_SIM_REEXPORT", "allow", 1);
  EXPECT_TRUE(imported.Export());
  ::setenv("COMMPOOL_SIM_REEXPORT", "refuse", 1);
  EXPECT_THROW(imported.Export(), Failure);
}

TEST_F(SimulatedMemory, AdvertisesFabricHandlesAndRefusesThem) {
  int advertised = 0;
  cuDeviceGetAttribute(&advertised, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 0);
  EXPECT_EQ(advertised, 1);
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle handle = 0;
  EXPECT_EQ(cuMemCreate(&handle, kSize, &properties, 0), CUDA_ERROR_NOT_PERMITTED);
}

TEST_F(SimulatedMemory, CannotBeMappedFromAnOffset) {
  const GpuAllocation allocation = GpuAllocation::Create(gpu(), 2 * kSize);
  CUdeviceptr address = 0;
  ASSERT_EQ(cuMemAddressReserve(&address, kSize, 0, 0, 0), CUDA_SUCCESS);
  ExpectViolation(cuMemMap(address, kSize, kSize, allocation.handle(), 0), "offset must be zero");
  EXPECT_EQ(cuMemAddressFree(address, kSize), CUDA_SUCCESS);
}

TEST_F(SimulatedMemory, NeedsAccessToBeSet) {
  const GpuAllocation allocation = GpuAllocation::Create(gpu(), kSize);
  const DeviceMapping read_only(gpu(), allocation, kSize, CU_MEM_ACCESS_FLAGS_PROT_READ);
  const DeviceMapping closed(gpu(), allocation, kSize, CU_MEM_ACCESS_FLAGS_PROT_NONE);
  char byte = 0;
  EXPECT_EQ(cuMemcpyDtoH(&byte, Address(read_only.data()), 1), CUDA_SUCCESS);
  ExpectViolation(cuMemcpyHtoD(Address(read_only.data()), &byte, 1), "cuMemSetAccess");
  ExpectViolation(cuMemcpyDtoH(&byte, Address(closed.data()), 1), "cuMemSetAccess");
}

TEST_F(SimulatedMemory, CannotBeUsedPastItsEnd) {
  ExpectViolation(cuMemsetD8Async(Address(memory_.data()) + 1, 0, kSize, stream_.get()),
                  "not all mapped");
}

TEST_F(SimulatedMemory, CannotBeUnmappedUnderQueuedWork) {
  stream_.Fill(memory_.data(), 1, 1);
  ExpectViolation(cuMemUnmap(Address(memory_.data()), kSize), "queued work");
  stream_.Synchronize();
}

TEST_F(SimulatedMemory, IsCountedWhileItLives) {
  const auto live = [] { return std::pair(sim::Count("handles"), sim::Count("mappings")); };
  const auto before = live();
  {
    const GpuAllocation allocation = GpuAllocation::Create(gpu(), kSize);
    const DeviceMapping mapping(gpu(), allocation, kSize);
    EXPECT_EQ(live(), std::pair(before.first + 1, before.second + 1));
  }
  EXPECT_EQ(live(), before);
}

using SimulatedDriver = SimTest;

TEST_F(SimulatedDriver, NeedsAContextForStreamsButNotToCreateMemory) {
  std::thread([&] {
    EXPECT_TRUE(GpuAllocation::Create(gpu(), kSize).Export());
    CUstream stream = nullptr;
    ExpectViolation(cuStreamCreate(&stream, 0), "no context");
    ExpectViolation(cuMemsetD8Async(Address(memory_.data()), 0, 1, nullptr), "no context");
  }).join();
}

TEST_F(SimulatedDriver, DoesNotWorkInAForkedChild) {
  const pid_t child = ::fork();
  if (int count = 0; child == 0) ::_exit(cuDeviceGetCount(&count));
  int status = 0;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED);
}

TEST_F(SimulatedDriver, FailsTheChosenCallAndNoOther) {
  sim::Fail("cuDeviceTotalMem", 2, CUDA_ERROR_OUT_OF_MEMORY);
  std::size_t bytes = 0;
  EXPECT_EQ(cuDeviceTotalMem(&bytes, 0), CUDA_SUCCESS);
  EXPECT_EQ(cuDeviceTotalMem(&bytes, 0), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuDeviceTotalMem(&bytes, 0), CUDA_SUCCESS);
}

TEST_F(SimulatedDriver, TakesFaultsFromTheEnvironment) {
  EXPECT_THAT(RunRanks(1, {{"COMMPOOL_SIM_FAIL", "cuDeviceGetName,cuDeviceTotalMem:2:2"}},
                       [](Rank&) {
                         char name[64];
                         std::size_t bytes = 0;
                         EXPECT_EQ(cuDeviceGetName(name, sizeof name, 0), CUDA_ERROR_UNKNOWN);
                         EXPECT_EQ(cuDeviceTotalMem(&bytes, 0), CUDA_SUCCESS);
                         EXPECT_EQ(cuDeviceTotalMem(&bytes, 0), CUDA_ERROR_OUT_OF_MEMORY);
                       }),
              ElementsAre(0));
}

TEST_F(SimulatedDriver, KeepsUuidsWhenTheVisibleDevicesChange) {
  const std::string second = InRank() ? "" : FindGpu(1).uuid;
  EXPECT_THAT(RunRanks(1, {{"CUDA_VISIBLE_DEVICES", "1"}, {"SECOND_UUID", second}},
                       [](Rank&) {
                         EXPECT_EQ(GpuCount(), 1);
                         EXPECT_EQ(FindGpu(0).uuid, std::getenv("SECOND_UUID"));
                       }),
              ElementsAre(0));
}

class SimulatedStreams : public SimTest {
 protected:
  SimulatedStreams() { cuEventCreate(&event_, 0); }
  ~SimulatedStreams() override { cuEventDestroy(event_); }

  std::uint8_t FirstByte() {
    cuCtxSynchronize();
    return stream_.Read(memory_.data(), 1)[0];
  }

  Stream other_{context_};
  CUevent event_ = nullptr;
};

TEST_F(SimulatedStreams, RunTheLaterOfTwoUnorderedWritesFirstWhicheverIsAwaited) {
  for (const Stream* awaited : {&stream_, &other_}) {
    other_.Fill(memory_.data() + 1, 1, 3);  // Older work in the way changes nothing.
    stream_.Fill(memory_.data(), 1, 1);
    other_.Fill(memory_.data(), 1, 2);
    awaited->Synchronize();
    EXPECT_EQ(FirstByte(), 1);
  }
}

TEST_F(SimulatedStreams, KeepTheOrderThatAnEventGives) {
  stream_.Fill(memory_.data(), 1, 1);
  cuEventRecord(event_, stream_.get());
  cuStreamWaitEvent(other_.get(), event_, 0);
  other_.Fill(memory_.data(), 1, 2);
  EXPECT_EQ(FirstByte(), 2);
}

TEST_F(SimulatedStreams, OrderTheLegacyStreamWithBlockingStreams) {
  CUstream blocking = nullptr;
  cuStreamCreate(&blocking, CU_STREAM_DEFAULT);
  cuMemsetD8Async(Address(memory_.data()), 1, 1, blocking);
  cuMemsetD8Async(Address(memory_.data()), 2, 1, nullptr);
  EXPECT_EQ(FirstByte(), 2);
  cuStreamDestroy(blocking);
}

TEST_F(SimulatedStreams, ForgetAnEventsFirstRecordingAtItsSecond) {
  const Stream idle(context_);
  stream_.Fill(memory_.data(), 1, 1);
  cuEventRecord(event_, stream_.get());
  cuEventRecord(event_, idle.get());
  cuStreamWaitEvent(other_.get(), event_, 0);
  other_.Fill(memory_.data(), 1, 2);
  EXPECT_EQ(FirstByte(), 1);
}

TEST_F(SimulatedStreams, CallAnEventThatWasNeverRecordedComplete) {
  stream_.Fill(memory_.data(), 1, 1);
  EXPECT_EQ(cuEventQuery(event_), CUDA_SUCCESS);
  EXPECT_EQ(sim::Count("queued"), 1);
  stream_.Synchronize();
}

TEST_F(SimulatedStreams, MakeProgressUnderRepeatedQueriesOnly) {
  stream_.Fill(memory_.data(), 1, 1);
  cuEventRecord(event_, stream_.get());
  EXPECT_EQ(cuEventQuery(event_), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(cuEventQuery(event_), CUDA_SUCCESS);
  EXPECT_EQ(sim::Count("queued"), 0);
}

TEST_F(SimulatedStreams, RefuseAnEventQueryDuringCaptureFromAnyThread) {
  CUgraph graph = nullptr;
  cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  ExpectViolation(cuEventQuery(event_), "captures a graph");
  std::thread([&] { ExpectViolation(cuEventQuery(event_), "captures a graph"); }).join();
  EXPECT_EQ(cuStreamEndCapture(stream_.get(), &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(SimulatedStreams, AllowAnEventQueryDuringCaptureInRelaxedMode) {
  CUgraph graph = nullptr;
  cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  std::thread([&] {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    EXPECT_EQ(cuEventQuery(event_), CUDA_SUCCESS);
  }).join();
  EXPECT_EQ(cuStreamEndCapture(stream_.get(), &graph), CUDA_SUCCESS);
  cuGraphDestroy(graph);
}

}  // namespace
}  // namespace commpool::testing
