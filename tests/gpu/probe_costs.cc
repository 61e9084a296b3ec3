// What the driver's calls for one chunk cost, and whether they wait for unrelated work.
#include <algorithm>
#include <map>

#include "tests/gpu/probe_tools.h"
#include "tests/sim/control.h"

namespace commpool::probe {
namespace {

// A chunk's life, call by call. Each goes through `around`, with its name.
void LiveOnce(CUdeviceptr address, std::size_t size,
              const std::function<void(const char*, const std::function<void()>&)>& around) {
  static const CUmemAllocationProp plain = Properties(/*fabric=*/false);
  static const CUmemAllocationProp fabric = Properties(/*fabric=*/true);
  Handle handle = 0;
  CUresult result{};
  around("create with a fabric handle",
         [&] { result = Cuda().cuMemCreate(&handle, size, &fabric, 0); });
  if (result == CUDA_SUCCESS) PROBE_MUST(cuMemRelease, handle);
  around("create", [&] { PROBE_MUST(cuMemCreate, &handle, size, &plain, 0); });
  around("map", [&] { PROBE_MUST(cuMemMap, address, size, 0, handle, 0); });
  around("set access", [&] { PROBE_MUST(cuMemSetAccess, address, size, &kReadWrite, 1); });
  around("unmap", [&] { PROBE_MUST(cuMemUnmap, address, size); });
  around("release", [&] { PROBE_MUST(cuMemRelease, handle); });
}

void TimeCalls(const char* condition) {
  for (const std::size_t mib : {2, 16, 256}) {
    const CUdeviceptr address = Reserve(mib << 20);
    std::map<std::string, std::vector<double>> samples;
    for (int i = 0; i < Repeats(200); ++i) {
      LiveOnce(address, mib << 20, [&](const char* name, const auto& call) {
        samples[name].push_back(SecondsOf(call));
      });
    }
    for (auto& [name, seconds] : samples) {
      std::ranges::sort(seconds);
      Record(
          "calls", Cat(name, ", ", mib, " MiB", condition),
          {{"median", seconds[seconds.size() / 2]}, {"p99", seconds[seconds.size() * 99 / 100]}});
    }
  }
}

void Calls() {
  UseContext();
  TimeCalls("");
  {
    const Child other("endless-copier");
    other.line().Receive();
    TimeCalls(", while another process copies");
  }
  SettledBytes();
  FillCard(/*spare=*/1 << 30);
  TimeCalls(", with 1 GiB free");
}

// The calls that return only once a stream's `work`, of about 200 ms, is done.
std::vector<std::string> CallsThatWaitFor(const std::function<void(CUstream)>& work) {
  constexpr std::size_t kSmall = 2 << 20;
  std::vector<std::string> waited;
  const auto around = [&](const char* name, const std::function<void()>& call) {
    const testing::Stream stream(UseContext());
    work(stream.get());
    call();
    if (Cuda().cuStreamQuery(stream.get()) != CUDA_ERROR_NOT_READY) waited.emplace_back(name);
    stream.Synchronize();
  };
  LiveOnce(Reserve(), kSize, around);
  std::byte* host = MapOnHost(NewMemfd(kSmall), kSmall);
  around("pin", [&] { CheckCuda(Pin(host, kSmall), "cuMemHostRegister"); });
  around("unpin", [&] { PROBE_MUST(cuMemHostUnregister, host); });
  return waited;
}

void WaitsForCopies() {
  UseContext();
  const CUdeviceptr device = testing::Address(Map(Create()));
  std::byte* host = NewPinned();
  Answer("calls that wait for an unrelated copy", CallsThatWaitFor([&](CUstream stream) {
           for (int i = 0; i < Repeats(40); ++i) {
             PROBE_MUST(cuMemcpyDtoHAsync, host, device, kSize, stream);
           }
         }));
}

// One thread that reads the clock for 200 ms.
constexpr const char* kSpin = R"(.version 7.0
.target sm_70
.address_size 64
.entry spin() {
  .reg .u64 now, end;
  .reg .pred early;
  mov.u64 end, %globaltimer;
  add.u64 end, end, 200000000;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ret;
})";

void WaitsForKernels() {
  if (sim::Present()) return;  // It runs no device code.
  struct {
    void* library = Cuda().library;
    COMMPOOL_BIND(cuModuleLoadData);
    COMMPOOL_BIND(cuModuleGetFunction);
    COMMPOOL_BIND(cuLaunchKernel);
  } const driver;
  UseContext();
  CUmodule module = nullptr;
  CUfunction spin = nullptr;
  CheckCuda(driver.cuModuleLoadData(&module, kSpin), "cuModuleLoadData");
  CheckCuda(driver.cuModuleGetFunction(&spin, module, "spin"), "cuModuleGetFunction");
  Answer("calls that wait for an unrelated kernel", CallsThatWaitFor([&](CUstream stream) {
           CheckCuda(driver.cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr),
                     "cuLaunchKernel");
         }));
}

}  // namespace

Roles CostRoles() {
  return {{"calls", Calls, Kind::kTiming},
          {"waits-for-copies", WaitsForCopies, Kind::kTiming},
          {"waits-for-kernels", WaitsForKernels, Kind::kTiming}};
}

}  // namespace commpool::probe
