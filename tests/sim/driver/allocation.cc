#include <fcntl.h>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/memory.h"

namespace commpool::sim {
namespace {

constexpr std::uint64_t kMagic = 0x5130'a110'ca71'0000;

}  // namespace

std::shared_ptr<Allocation> Allocation::Create(int gpu, std::size_t size, int handle_types) {
  Fd fd = NewMemory(gpu, size);
  const Header header{kMagic, size, gpu, handle_types};
  CheckErrno(::pwrite(fd.get(), &header, sizeof header, 0), "pwrite");
  return std::make_shared<Allocation>(std::move(fd), false);
}

std::shared_ptr<Allocation> Allocation::Import(int fd) {
  return std::make_shared<Allocation>(Fd(::fcntl(fd, F_DUPFD_CLOEXEC, 0)), true);
}

Allocation::Allocation(Fd fd, bool imported) : fd_(std::move(fd)), imported_(imported) {
  if (::pread(fd_.get(), &header_, sizeof header_, 0) != sizeof header_ ||
      header_.magic != kMagic) {
    throw Refusal{CUDA_ERROR_INVALID_VALUE};
  }
  if (DeviceOf(header_.gpu) < 0) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
}

bool Allocation::CanBeExported(CUmemAllocationHandleType type) const {
  const std::string_view rule = Setting("COMMPOOL_SIM_REEXPORT");
  const bool again =
      rule == "allow" || (rule == "fd" && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return (handle_types() & type) != 0 && (!imported_ || again);
}

bool HasImexChannel() { return Setting("COMMPOOL_SIM_IMEX") == "1"; }

}  // namespace commpool::sim
