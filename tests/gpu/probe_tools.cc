#include "tests/gpu/probe_tools.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "common/packet_socket.h"
#include "tests/sim/control.h"
#include "tests/support/wait.h"

namespace commpool::probe {
namespace {

constexpr int kParentFd = 200;
constexpr std::size_t kChecked = 2 << 20;
constexpr CUmemAllocationHandleType kFdHandle = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

bool Supports(CUdevice_attribute attribute) {
  int value = 0;
  return Cuda().cuDeviceGetAttribute(&value, attribute, 0) == CUDA_SUCCESS && value != 0;
}

// NVML's header is not among those that the build needs.
class Nvml {
 public:
  Nvml() : library_(::dlopen("libnvidia-ml.so.1", RTLD_NOW)) {
    Rely(library_ != nullptr, "loading libnvidia-ml.so.1");
    Call("nvmlInit_v2");
    Call("nvmlDeviceGetHandleByUUID", FindGpu(0).uuid.c_str(), &device_);
  }

  std::uint64_t Used() const {
    std::array<unsigned long long, 3> total_free_used{};
    Call("nvmlDeviceGetMemoryInfo", device_, total_free_used.data());
    return total_free_used[2];
  }

 private:
  template <typename... Arguments>
  void Call(const char* name, Arguments... arguments) const {
    const int result = FindSymbol<int (*)(Arguments...)>(library_, name)(arguments...);
    Rely(result == 0, Cat(name, ", which gave ", result));
  }

  void* library_;
  void* device_ = nullptr;
};

}  // namespace

void LogLine(const std::string& line) {
  std::printf("[%d] %s\n", ::getpid(), line.c_str());
  std::fflush(stdout);
}

void Rely(bool holds, const std::string& what) {
  if (!holds) throw Failure(Code::kInternal, "cannot rely on ", what);
}

void Record(const char* section, const std::string& name, const nlohmann::json& value) {
  LogLine("result: " + nlohmann::json::array({section, name, value}).dump());
}

std::string NameOf(CUresult result) {
  const char* name = nullptr;
  if (Cuda().cuGetErrorName(result, &name) != CUDA_SUCCESS) return Cat(result);
  return name + std::strlen(result == CUDA_SUCCESS ? "CUDA_" : "CUDA_ERROR_");
}

double SecondsOf(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return testing::Seconds(std::chrono::steady_clock::now() - start).count();
}

int Repeats(int on_hardware) { return sim::Present() ? 2 : on_hardware; }

bool Logged(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) Log("  ", call, " -> ", NameOf(result));
  return result == CUDA_SUCCESS;
}

CUmemAllocationProp Properties(bool fabric) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
                                     fabric ? kFdHandle | CU_MEM_HANDLE_TYPE_FABRIC : kFdHandle),
                                 .location = kReadWrite.location};
  properties.allocFlags.gpuDirectRDMACapable =
      Supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  return properties;
}

Handle Create(std::size_t size) {
  Handle handle = 0;
  CUmemAllocationProp properties = Properties(/*fabric=*/true);
  if (Cuda().cuMemCreate(&handle, size, &properties, 0) == CUDA_SUCCESS) return handle;
  properties = Properties(/*fabric=*/false);
  PROBE_MUST(cuMemCreate, &handle, size, &properties, 0);
  return handle;
}

Handle Import(const Fd& fd) {
  Handle handle = 0;
  PROBE_MUST(cuMemImportFromShareableHandle, &handle,
             reinterpret_cast<void*>(static_cast<std::intptr_t>(fd.get())), kFdHandle);
  return handle;
}

Fd TryExport(Handle handle) {
  int fd = -1;
  return PROBE_TRY(cuMemExportToShareableHandle, &fd, handle, kFdHandle, 0) ? Fd(fd) : Fd();
}

CUdeviceptr Reserve(std::size_t size) {
  CUdeviceptr address = 0;
  PROBE_MUST(cuMemAddressReserve, &address, size, FindGpu(0).granularity, 0, 0);
  return address;
}

std::byte* Map(Handle handle, std::size_t size, CUmemAccess_flags access) {
  const CUdeviceptr address = Reserve(size);
  const CUmemAccessDesc description{kReadWrite.location, access};
  PROBE_MUST(cuMemMap, address, size, 0, handle, 0);
  PROBE_MUST(cuMemSetAccess, address, size, &description, 1);
  return reinterpret_cast<std::byte*>(address);
}

void Unmap(std::byte* data) { PROBE_MUST(cuMemUnmap, testing::Address(data), kSize); }

void FillCard(std::size_t spare) {
  const CUmemAllocationProp properties = Properties(/*fabric=*/false);
  const Handle kept_free = spare > 0 ? Create(spare) : 0;
  for (std::size_t size = std::size_t{8} << 30; size >= FindGpu(0).granularity; size /= 8) {
    for (Handle handle = 0; Cuda().cuMemCreate(&handle, size, &properties, 0) == CUDA_SUCCESS;) {
    }
  }
  if (spare > 0) PROBE_MUST(cuMemRelease, kept_free);
}

Fd NewMemfd(std::size_t size) {
  Fd fd(CheckErrno(::memfd_create("probe", MFD_CLOEXEC), "memfd_create"));
  CheckErrno(::ftruncate(fd.get(), static_cast<off_t>(size)), "ftruncate");
  return fd;
}

std::byte* MapOnHost(const Fd& fd, std::size_t size, int protection, int sharing) {
  void* data = ::mmap(nullptr, size, protection, sharing, fd.get(), 0);
  Rely(data != MAP_FAILED, "mapping shared memory");
  return static_cast<std::byte*>(data);
}

CUresult Pin(void* host, std::size_t size, unsigned flags) {
  return Cuda().cuMemHostRegister(host, size, CU_MEMHOSTREGISTER_PORTABLE | flags);
}

std::byte* NewPinned(std::size_t size) {
  std::byte* host = MapOnHost(NewMemfd(size), size);
  Rely(Logged(Pin(host, size), "cuMemHostRegister"), "pinning shared memory");
  return host;
}

void Fill(std::byte* data, std::uint8_t value) {
  PROBE_MUST(cuMemsetD8Async, testing::Address(data), value, kChecked, nullptr);
  PROBE_MUST(cuStreamSynchronize, nullptr);
}

bool Holds(const std::byte* data, std::uint8_t value) {
  std::vector<std::uint8_t> bytes(kChecked, ~value);
  PROBE_MUST(cuMemcpyDtoHAsync, bytes.data(), testing::Address(data), kChecked, nullptr);
  PROBE_MUST(cuStreamSynchronize, nullptr);
  return std::ranges::count(bytes, value) == std::ssize(bytes);
}

const testing::Context& UseContext() {
  // Never destroyed: no CUDA call may come from an exit-time destructor.
  static const auto* const context = new testing::Context(0);
  [[maybe_unused]] static const auto* volatile const scope = new testing::Context::Scope(*context);
  return *context;
}

std::int64_t UsedBytes() {
  static const Nvml nvml;
  return static_cast<std::int64_t>(nvml.Used());
}

std::int64_t SettledBytes() {
  std::int64_t used = UsedBytes();
  const auto changed = [&] {
    const std::int64_t before = std::exchange(used, UsedBytes());
    return used != before;
  };
  const testing::Seconds quiet(sim::Present() ? 0 : 0.3);
  for (int i = 0; i < 10 && testing::WaitUntil(changed, quiet);) ++i;
  return used;
}

void Line::Send(const std::string& text, const Fd& fd) const {
  Rely(SendPacket(socket_.get(), text, fd.get()) == Io::kDone, "the other process, which is gone");
}

Line::Note Line::Receive() const {
  std::array<char, 512> storage{};
  Packet packet;
  Io io = Io::kWouldBlock;
  std::ignore = testing::WaitUntil(
      [&] { return (io = ReceivePacket(socket_.get(), storage, packet)) != Io::kWouldBlock; });
  Rely(io == Io::kDone, "the other process, which is gone or silent");
  return {std::string(packet.payload), std::move(packet.fd)};
}

const Line& Parent() {
  static const Line line{Fd(::dup(kParentFd))};
  return line;
}

std::pair<Fd, Fd> Child::NewSockets() {
  std::array<int, 2> ends{};
  CheckErrno(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  return {Fd(ends[0]), Fd(ends[1])};
}

Child::Child(const std::string& role, const testing::Environment& environment,
             std::pair<Fd, Fd> sockets)
    : line_(std::move(sockets.first)),
      process_({testing::ThisProgram(), role}, environment, {{kParentFd, sockets.second.get()}}) {}

bool Child::Succeeds(int seconds) {
  std::ignore =
      testing::WaitUntil([&] { return process_.Poll().has_value(); }, testing::Seconds(seconds));
  return process_.Kill() == 0;
}

}  // namespace commpool::probe
