// File descriptors, errno and the environment.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "common/failure.h"

namespace commpool {

// Owns one file descriptor, or none.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.Release()) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  // Gives up ownership without closing.
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// A Failure that reads "<what>: <the text of error>".
template <typename... Parts>
Failure ErrnoFailure(int error, const Parts&... what) {
  Code code = Code::kInternal;
  if (error == ENOMEM) code = Code::kOutOfMemory;
  if (error == EACCES || error == EPERM) code = Code::kPermissionDenied;
  return Failure(code, what..., ": ", std::generic_category().message(error));
}

// Returns `result` of a system call, or throws ErrnoFailure if it is negative.
template <typename Result, typename... Parts>
Result CheckErrno(Result result, const Parts&... what) {
  if (result < 0) throw ErrnoFailure(errno, what...);
  return result;
}

// The read end, then the write end. Both are close-on-exec.
inline std::pair<Fd, Fd> NewPipe() {
  std::array<int, 2> ends{};
  CheckErrno(::pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

// Empty if the variable is not set.
inline std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace commpool
