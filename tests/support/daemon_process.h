// The real commpoold inside a test. It and commpoolctl are taken from ../../bin, seen from the test
// program, which is where both the build tree and the GPU bundle have them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/subprocess.h"
#include "tests/support/temp_dir.h"
#include "tests/support/wait.h"

namespace commpool::testing {

// Enums keep their full names, such as "LEASE_STATE_ACTIVE".
struct LeaseView {
  std::string id;
  std::string pool;
  std::string group;
  std::string state;
  std::string origin;
  std::uint64_t size_bytes = 0;
  std::vector<pid_t> holders;
};

// What commpoolctl shows of the daemon that serves `dir`.
class DaemonView {
 public:
  explicit DaemonView(std::filesystem::path dir) : dir_(std::move(dir)) {}

  const std::filesystem::path& dir() const { return dir_; }

  // In the pool of that name, or in all pools. Throws if there is no such pool.
  std::uint64_t LeasedBytes(const std::string& pool) const;
  std::uint64_t LeasedBytes() const;

  std::vector<LeaseView> Leases() const;

  // Runs commpoolctl, and returns what it prints. Throws if it fails.
  std::string Ctl(const std::vector<std::string>& arguments) const;

 private:
  std::filesystem::path dir_;
};

// A daemon in a temporary directory, ready when the constructor returns. If this process has the
// simulated driver, so does the daemon, with its --device-nodes.
class DaemonProcess : private TempDir, public DaemonView {
 public:
  explicit DaemonProcess(std::vector<std::string> flags = {}, Environment environment = {});
  ~DaemonProcess() { Kill(SIGTERM); }

  pid_t pid() const { return process_->pid(); }

  // Ends the daemon and returns its status, as Subprocess::Kill does.
  int Kill(int signal = SIGKILL) { return process_->Kill(signal); }

 private:
  std::optional<Subprocess> process_;
};

}  // namespace commpool::testing
