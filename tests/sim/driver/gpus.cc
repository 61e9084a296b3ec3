#include "tests/sim/driver/gpus.h"

#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <set>
#include <span>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/machine_file.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

// The pid of its maker follows.
std::string MemfdPrefix(int gpu) {
  return Cat("simulated-gpu", gpu, '-',
             std::hash<std::string_view>()(Setting("COMMPOOL_SIM_MACHINE")), '.');
}

pid_t PidAtStartOf(std::string_view text) {
  pid_t pid = 0;
  std::from_chars(text.begin(), text.end(), pid);
  return pid;
}

struct MemoryFds {
  std::set<int> open;
};

// The numbers stay taken, since the objects that own them live on in the child.
void DropMemoryFds() {
  const Fd nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  for (const int fd : Immortal<MemoryFds>().open) ::dup3(nothing.get(), fd, O_CLOEXEC);
}

// As the library loads: registering under the lock could deadlock with another thread's fork.
[[maybe_unused]] const int kDropsAtFork = ::pthread_atfork(nullptr, nullptr, DropMemoryFds);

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

MemoryFd::MemoryFd(Fd fd) : fd_(std::move(fd)) {
  if (fd_) Immortal<MemoryFds>().open.insert(fd_.get());
}

MemoryFd::~MemoryFd() {
  if (fd_) Immortal<MemoryFds>().open.erase(fd_.get());
}

// Counting is slow, so the machine keeps a figure that is never too low, and the count is taken
// only when that says no. Its lock keeps two processes from taking the same room.
namespace {

// The file's figure is never too low, so the card is looked at only when it seems full.
std::vector<std::size_t> UsedIfRoom(const MachineFile& file, int gpu, std::size_t size) {
  std::vector<std::size_t> used = file.Read<std::size_t>();
  used.resize(1);
  if (size > 0 && (!file.shared() || used[0] + size > GpuBytes())) used[0] = UsedBytes(gpu);
  if (size > GpuBytes() - used[0]) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  return used;
}

}  // namespace

void RequireRoom(int gpu) { UsedIfRoom(MachineFile(Cat("gpu", gpu)), gpu, kGranularity); }

MemoryFd NewMemory(int gpu, std::size_t size) {
  const MachineFile file(Cat("gpu", gpu));
  std::vector<std::size_t> used = UsedIfRoom(file, gpu, size);
  const std::string name = Cat(MemfdPrefix(gpu), ::getpid());
  Fd memory(CheckErrno(::memfd_create(name.c_str(), MFD_CLOEXEC), "memfd_create"));
  CheckErrno(::ftruncate(memory.get(), static_cast<off_t>(kHeaderBytes + size)), "ftruncate");
  used[0] += size;
  file.Write(used);
  return MemoryFd(std::move(memory));
}

std::size_t UsedBytes(int gpu) {
  std::size_t used = 0;
  for (const auto& [pid, bytes] : UsedBytesByProcess(gpu)) used += bytes;
  return std::min(used, GpuBytes());
}

// The kernel already counts references across processes, also those of a process that is killed.
std::map<pid_t, std::size_t> UsedBytesByProcess(int gpu) {
  const std::string prefix = "/memfd:" + MemfdPrefix(gpu);
  std::map<pid_t, std::size_t> used;
  std::map<ino_t, std::pair<pid_t, std::size_t>> pieces;
  glob_t fds{};
  ::glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, nullptr, &fds);
  for (const char* path : std::span(fds.gl_pathv, fds.gl_pathc)) {
    std::error_code gone;
    const std::string name = std::filesystem::read_symlink(path, gone);
    struct stat file{};
    if (!name.starts_with(prefix) || ::stat(path, &file) != 0 || file.st_size == 0) continue;
    const pid_t holder = PidAtStartOf(path + std::strlen("/proc/"));
    const pid_t maker = PidAtStartOf(name.substr(prefix.size()));
    used.try_emplace(holder);
    if (holder == maker || !pieces.contains(file.st_ino)) {
      pieces[file.st_ino] = {holder, static_cast<std::size_t>(file.st_size) - kHeaderBytes};
    }
  }
  ::globfree(&fds);
  for (const auto& [inode, piece] : pieces) used[piece.first] += piece.second;
  return used;
}

}  // namespace commpool::sim
