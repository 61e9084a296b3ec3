#include "tests/gpu/probe_tools.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "common/packet_socket.h"
#include "tests/support/wait.h"

namespace commpool::probe {
namespace {

constexpr int kParentFd = 200;
constexpr std::size_t kChecked = 2 << 20;
constexpr CUmemAllocationHandleType kFdHandle = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

int Attribute(CUdevice_attribute attribute) {
  int value = 0;
  PROBE_TRY(cuDeviceGetAttribute, &value, attribute, 0);
  return value;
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

bool Logged(CUresult result, const char* call) {
  const char* name = nullptr;
  Cuda().cuGetErrorName(result, &name);
  Log("  ", call, " -> ", result, ' ', name != nullptr ? name : "");
  return result == CUDA_SUCCESS;
}

Handle Create() {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  properties.allocFlags.gpuDirectRDMACapable =
      Attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  Handle handle = 0;
  if (Attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) != 0) {
    properties.requestedHandleTypes =
        static_cast<CUmemAllocationHandleType>(kFdHandle | CU_MEM_HANDLE_TYPE_FABRIC);
    if (Logged(Cuda().cuMemCreate(&handle, kSize, &properties, 0), "cuMemCreate with FABRIC")) {
      return handle;
    }
  }
  properties.requestedHandleTypes = kFdHandle;
  PROBE_MUST(cuMemCreate, &handle, kSize, &properties, 0);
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

std::byte* Map(Handle handle, CUmemAccess_flags access) {
  CUdeviceptr address = 0;
  const CUmemAccessDesc description{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, access};
  PROBE_MUST(cuMemAddressReserve, &address, kSize, FindGpu(0).granularity, 0, 0);
  PROBE_MUST(cuMemMap, address, kSize, 0, handle, 0);
  PROBE_MUST(cuMemSetAccess, address, kSize, &description, 1);
  return reinterpret_cast<std::byte*>(address);
}

void Unmap(std::byte* data) { PROBE_MUST(cuMemUnmap, testing::Address(data), kSize); }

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

std::int64_t UsedMiB() {
  static const Nvml nvml;
  return static_cast<std::int64_t>(nvml.Used() >> 20);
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
