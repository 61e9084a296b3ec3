// Where slabs come from: the daemon's one seam to the system's memory.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/posix.h"
#include "daemon/ledger/card.h"

namespace commpool::daemon {

struct DeviceInfo {
  std::string name;  // Of its pool.
  std::string description;
  Bytes total;
  Bytes granularity;
  bool is_gpu;
};

// Thread-safe.
class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }

  // A new slab, which lives until the last copy of the fd and the last mapping are gone. May block.
  // Throws kOutOfMemory if the device is full.
  // REQUIRES: `size` is a multiple of the granularity.
  virtual Fd CreateSlab(Bytes size) const = 0;

  // What tells the slab from every other, or 0 if nothing does.
  virtual std::uint64_t InodeOf(int /*slab*/) const { return 0; }

  // Takes an fd that is said to be a slab of this device, size and inode, and returns one for
  // reading and writing it. Throws kInvalidArgument where that can be seen to be untrue. May block.
  virtual Fd Recognize(Fd fd, Bytes size, std::uint64_t inode) const = 0;

  // An fd through which the slab cannot be written, if the device has such a thing.
  virtual Fd ForReading(int /*slab*/) const { return {}; }

  // Who uses a GPU. May block. Throws if the driver does not say.
  virtual CardReading Read() const { return {}; }

  // The file that a client must be able to open to lease here; empty if anyone may. Throws
  // kPermissionDenied if there is one and it cannot be found.
  virtual std::filesystem::path Node() const = 0;

  // Throws kPermissionDenied unless `fd` is Node(), open for reading and writing. That proves that
  // the file's mode and the client's cgroup both let it use the device.
  void CheckAccess(int fd) const;

 private:
  DeviceInfo info_;
};

using Devices = std::vector<std::unique_ptr<Device>>;

// Its slabs are sealed memfds.
std::unique_ptr<Device> HostDevice();

// Every GPU that this process can use; none, with a line in the log, where there is no driver.
// Throws kUnavailable if the GPUs are not ready yet. `nodes` is the directory of the nvidiaN files.
Devices GpuDevices(const std::filesystem::path& nodes);

}  // namespace commpool::daemon
