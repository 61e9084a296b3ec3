#include <fcntl.h>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/costs.h"
#include "tests/sim/driver/memory.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

constexpr std::uint64_t kMagic = 0x5130'a110'ca71'0000;

}  // namespace

std::shared_ptr<Allocation> Allocation::Create(int gpu, std::size_t size, int handle_types) {
  MemoryFd fd;
  try {
    if ((handle_types & CU_MEM_HANDLE_TYPE_FABRIC) != 0 && !HasImexChannel()) {
      throw Refusal{CUDA_ERROR_NOT_PERMITTED};
    }
    fd = NewMemory(gpu, size);
  } catch (const Refusal&) {
    Charge(TheCosts().refused_create_seconds);
    throw;
  }
  Charge(TheCosts().create_seconds + TheCosts().create_seconds_per_gib * InGib(size));
  const Header header{kMagic, size, gpu, handle_types};
  CheckErrno(::pwrite(fd.get(), &header, sizeof header, 0), "pwrite");
  return std::make_shared<Allocation>(std::move(fd), false);
}

std::shared_ptr<Allocation> Allocation::Import(int fd) {
  return std::make_shared<Allocation>(MemoryFd(Fd(::fcntl(fd, F_DUPFD_CLOEXEC, 0))), true);
}

Allocation::Allocation(MemoryFd fd, bool imported) : fd_(std::move(fd)), imported_(imported) {
  if (::pread(fd_.get(), &header_, sizeof header_, 0) != sizeof header_ ||
      header_.magic != kMagic) {
    throw Refusal{CUDA_ERROR_UNKNOWN};
  }
  if (DeviceOf(header_.gpu) < 0) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
}

// Whichever call lets go last, a release or an unmap, pays for freeing the pages.
Allocation::~Allocation() {
  if (!imported_) Charge(TheCosts().release_seconds_per_gib * InGib(size()));
}

bool Allocation::CanBeExported(CUmemAllocationHandleType type) const {
  const std::string_view rule = Setting("COMMPOOL_SIM_REEXPORT");
  const bool again =
      rule == "allow" || (rule == "fd" && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return (handle_types() & type) != 0 && (!imported_ || again);
}

}  // namespace commpool::sim
