#include "daemon/base/files.h"

#include <fcntl.h>

#include <array>

#include "common/posix.h"

namespace commpool::daemon {

std::optional<std::string> ReadFile(const std::filesystem::path& path, std::size_t most) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> chunk{};
  while (text.size() <= most) {
    const ssize_t size = file ? ::read(file.get(), chunk.data(), chunk.size()) : -1;
    if (size == 0) break;
    if (size < 0 && (errno == ENOENT || errno == ESRCH)) return std::nullopt;
    text.append(chunk.data(), CheckErrno(size, "cannot read ", path.native()));
  }
  return text;
}

}  // namespace commpool::daemon
