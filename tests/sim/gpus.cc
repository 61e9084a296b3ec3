#include "tests/sim/gpus.h"

#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <span>

#include "common/failure.h"

namespace commpool::sim {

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

std::string MemfdName(int gpu) { return Cat("simulated-gpu", gpu); }

std::size_t TotalBytes() {
  const char* text = std::getenv("COMMPOOL_SIM_GPU_BYTES");
  return text != nullptr ? std::stoull(text) : std::size_t{16} << 30;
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

}  // namespace commpool::sim
