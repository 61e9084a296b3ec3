#include "tests/sim/driver/gpus.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>

#include "tests/sim/driver/core.h"

namespace commpool::sim {
namespace {

std::string MemfdName(int gpu) {
  return Cat("simulated-gpu", gpu, '-',
             std::hash<std::string_view>()(Setting("COMMPOOL_SIM_MACHINE")), '.');
}

}  // namespace

std::string UuidText(int gpu) {
  return Cat("GPU-5130000", gpu, "-0000-4000-8000-00000000000", gpu);
}

CUuuid Uuid(int gpu) {
  std::string digits = UuidText(gpu).substr(4);
  std::erase(digits, '-');
  CUuuid uuid{};
  for (std::size_t i = 0; i < sizeof uuid.bytes; ++i) {
    uuid.bytes[i] = static_cast<char>(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
  }
  return uuid;
}

std::size_t TotalBytes() {
  return static_cast<std::size_t>(Setting("COMMPOOL_SIM_GPU_BYTES", 16.0 * (1 << 30)));
}

// The kernel already counts references across processes, also those of a process that is killed.
std::size_t UsedBytes(int gpu) {
  const std::string prefix = "/memfd:" + MemfdName(gpu);
  std::set<ino_t> seen;
  std::size_t used = 0;
  glob_t fds{};
  ::glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, nullptr, &fds);
  for (const char* path : std::span(fds.gl_pathv, fds.gl_pathc)) {
    std::error_code gone;
    struct stat file{};
    if (std::filesystem::read_symlink(path, gone).native().starts_with(prefix) &&
        ::stat(path, &file) == 0 && file.st_size > 0 && seen.insert(file.st_ino).second) {
      used += static_cast<std::size_t>(file.st_size) - kHeaderBytes;
    }
  }
  ::globfree(&fds);
  return std::min(used, TotalBytes());
}

// Counting is slow, so a file in the machine's directory keeps a figure that is never too low, and
// the count is taken only when that says no. Its lock keeps two processes from taking the same
// room.
Fd NewMemory(int gpu, std::size_t size) {
  const std::string_view machine = Setting("COMMPOOL_SIM_MACHINE");
  Fd file;
  if (!machine.empty()) {
    file = Fd(::open(Cat(machine, "/gpu", gpu).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    ::flock(file.get(), LOCK_EX);
  }
  std::size_t used = 0;
  if (::pread(file.get(), &used, sizeof used, 0) < 0 || used + size > TotalBytes()) {
    used = UsedBytes(gpu);
  }
  if (size > TotalBytes() - used) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  Fd memory(CheckErrno(::memfd_create(MemfdName(gpu).c_str(), MFD_CLOEXEC), "memfd_create"));
  CheckErrno(::ftruncate(memory.get(), static_cast<off_t>(kHeaderBytes + size)), "ftruncate");
  used += size;
  if (file) CheckErrno(::pwrite(file.get(), &used, sizeof used, 0), "pwrite");
  return memory;
}

}  // namespace commpool::sim
