#include <fcntl.h>
#include <sys/mman.h>

#include <cstdlib>
#include <string_view>

#include "tests/sim/core.h"
#include "tests/sim/memory.h"

namespace commpool::sim {
namespace {

constexpr std::uint64_t kMagic = 0x5130'a110'ca71'0000;

}  // namespace

std::shared_ptr<Allocation> Allocation::Create(int gpu, std::size_t size, bool shareable) {
  if (size > TotalBytes()) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  Fd fd(CheckErrno(::memfd_create(MemfdName(gpu).c_str(), MFD_CLOEXEC), "memfd_create"));
  CheckErrno(::ftruncate(fd.get(), static_cast<off_t>(kHeaderBytes + size)), "ftruncate");
  const Header header{kMagic, size, gpu, shareable};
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
  void* data =
      ::mmap(nullptr, header_.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd_.get(), kHeaderBytes);
  if (data == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  ::madvise(data, header_.size, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(data);
}

Allocation::~Allocation() { ::munmap(data_, header_.size); }

bool Allocation::CanBeExported() const {
  const char* rule = std::getenv("COMMPOOL_SIM_REEXPORT");
  return shareable() && (!imported_ || (rule != nullptr && std::string_view(rule) == "allow"));
}

}  // namespace commpool::sim
