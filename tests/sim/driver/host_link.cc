#include "tests/sim/driver/host_link.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <thread>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/gpus.h"

namespace commpool::sim {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kLeastTimedCopy = 1 << 20;
// As on PCIe 5: 24 GiB/s from pinned memory, 8 through the driver's staging, and 10 to pin.
constexpr double kPageableShare = 8.0 / 24;
constexpr double kPinningShare = 10.0 / 24;

Clock::duration TimeFor(std::size_t size, double share) {
  const double speed = Setting("COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND", 24.0 * (1 << 30));
  return std::chrono::round<Clock::duration>(
      std::chrono::duration<double>(static_cast<double>(size) / speed / share));
}

}  // namespace

Clock::time_point BookCopy(int gpu, Direction direction, std::size_t size, bool pinned) {
  if (size < kLeastTimedCopy) return {};
  static std::array<std::array<Clock::time_point, 2>, kGpus> booked_until;
  Clock::time_point& until = booked_until.at(gpu).at(static_cast<std::size_t>(direction));
  Fd file;
  if (const std::string_view machine = Setting("COMMPOOL_SIM_MACHINE"); !machine.empty()) {
    const std::string path = Cat(machine, "/link", gpu, '-', static_cast<int>(direction));
    file = Fd(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    ::flock(file.get(), LOCK_EX);
  }
  if (file) CheckErrno(::pread(file.get(), &until, sizeof until, 0), "pread");
  until = std::max(until, Clock::now()) + TimeFor(size, pinned ? 1 : kPageableShare);
  if (file) CheckErrno(::pwrite(file.get(), &until, sizeof until, 0), "pwrite");
  return until;
}

void PayForPinning(std::size_t size) {
  if (size < kLeastTimedCopy) return;
  Lock().unlock();
  std::this_thread::sleep_for(TimeFor(size, kPinningShare));
  Lock().lock();
}

}  // namespace commpool::sim
