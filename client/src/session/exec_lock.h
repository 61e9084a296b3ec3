// Lets the daemon see that this process has called `exec`. See Hello.exec_lock in session.proto.
#pragma once

#include <cstdint>
#include <filesystem>

namespace commpool::client {

class ExecLock {
 public:
  // Holds no lock if `file` cannot be locked and mapped.
  explicit ExecLock(const std::filesystem::path& file);
  ExecLock(const ExecLock&) = delete;
  ~ExecLock();

  // 0 if there is no lock.
  std::uint64_t offset() const { return offset_; }

 private:
  void* mapping_ = nullptr;
  std::uint64_t offset_ = 0;
};

}  // namespace commpool::client
