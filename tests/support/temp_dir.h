#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "common/posix.h"

namespace commpool::testing {

// A new directory, removed with all that is in it. It ignores $TMPDIR, which can be too long for
// the path of a socket.
class TempDir {
 public:
  TempDir() {
    std::string path = "/tmp/commpool-XXXXXX";
    if (::mkdtemp(path.data()) == nullptr) throw ErrnoFailure(errno, "cannot create ", path);
    path_ = path;
  }
  TempDir(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace commpool::testing
