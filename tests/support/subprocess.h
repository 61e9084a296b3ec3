#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace commpool::testing {

// Variables to set on top of this process's own.
using Environment = std::map<std::string, std::string>;

// A child that runs a program. It is killed with its owner, and with the thread that started it.
// A status is the exit code, or 128 plus the signal.
class Subprocess {
 public:
  // `fds` maps a number in the child to the fd here that it is a copy of.
  explicit Subprocess(std::vector<std::string> command, const Environment& environment = {},
                      const std::map<int, int>& fds = {});
  Subprocess(const Subprocess&) = delete;
  ~Subprocess() { Kill(); }

  pid_t pid() const { return pid_; }

  // Empty while it runs.
  std::optional<int> Poll();

  // Sends `signal`, and SIGKILL if that has not ended it after a while. Returns its status.
  int Kill(int signal = SIGKILL);

 private:
  pid_t pid_;
  std::optional<int> status_;
};

// What `command` prints. Throws unless it exits with 0.
std::string OutputOf(const std::vector<std::string>& command);

std::filesystem::path ThisProgram();

}  // namespace commpool::testing
