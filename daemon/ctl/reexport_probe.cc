#include "daemon/ctl/reexport_probe.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "common/cuda_driver.h"
#include "common/cuda_memory.h"
#include "common/packet_socket.h"

namespace commpool::daemon::ctl {
namespace {

// cuInit can take tens of seconds on a node whose GPUs are cold.
constexpr int kProbeTimeoutMs = 120'000;

// Sends the fd, or a failure's code and message. Then stays, as a daemon would, until the parent
// goes.
[[noreturn]] void Create(const Fd& socket) noexcept {
  try {
    const Gpu gpu = FindGpu(0);
    SendPacket(socket.get(), "memory", GpuAllocation::Create(gpu, gpu.granularity).Export().get());
  } catch (const Failure& failure) {
    SendPacket(socket.get(), Cat(static_cast<char>(failure.code()), failure.what()));
  }
  pollfd closed{.fd = socket.get(), .events = POLLIN};
  ::poll(&closed, 1, -1);
  ::_exit(0);
}

class Mapped {
 public:
  Mapped(const GpuAllocation& allocation, Bytes size) : size_(size) {
    COMMPOOL_CUDA(cuMemAddressReserve, &address_, size, size, 0, 0);
    const CUresult result = Cuda().cuMemMap(address_, size, 0, allocation.handle(), 0);
    if (result != CUDA_SUCCESS) Cuda().cuMemAddressFree(address_, size);
    CheckCuda(result, "cuMemMap");
  }
  Mapped(const Mapped&) = delete;
  ~Mapped() {
    Cuda().cuMemUnmap(address_, size_);
    Cuda().cuMemAddressFree(address_, size_);
  }

  void* data() const { return reinterpret_cast<void*>(address_); }

 private:
  CUdeviceptr address_ = 0;
  Bytes size_;
};

}  // namespace

ReexportProbe::ReexportProbe() {
  auto [ours, theirs] = NewPacketSocketPair();
  socket_ = std::move(ours);
  child_ = CheckErrno(::fork(), "cannot start the re-export probe");
  if (child_ != 0) return;
  socket_ = Fd();
  // Or whoever reads doctor's output would wait for a child that is stuck in the driver.
  const Fd nowhere(::open("/dev/null", O_WRONLY));
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(nowhere.get(), fd);
  Create(theirs);
}

ReexportProbe::~ReexportProbe() {
  ::kill(child_, SIGKILL);
  // One that never answered may be where no signal reaches it.
  if (memory_ || !trouble_.empty()) ::waitpid(child_, nullptr, 0);
}

bool ReexportProbe::WaitForChild() {
  pollfd readable{.fd = socket_.get(), .events = POLLIN};
  ::poll(&readable, 1, kProbeTimeoutMs);
  std::array<char, 1024> storage{};
  Packet packet;
  if (ReceivePacket(socket_.get(), storage, packet) != Io::kDone) return false;
  memory_ = std::move(packet.fd);
  if (!memory_) trouble_ = packet.payload;
  return true;
}

std::optional<std::string> ReexportProbe::Run() const {
  if (!memory_) throw Failure(static_cast<Code>(trouble_.front()), trouble_.substr(1));
  const Gpu gpu = FindGpu(0);
  const Mapped mapped(GpuAllocation::Import(memory_.get()), gpu.granularity);
  return ReexportRefusal(gpu, GpuAllocation::Retain(mapped.data()));
}

}  // namespace commpool::daemon::ctl
