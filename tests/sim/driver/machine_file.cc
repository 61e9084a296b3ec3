#include "tests/sim/driver/machine_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <map>

#include "tests/sim/driver/core.h"
#include "tests/sim/driver/settings.h"

namespace commpool::sim {
namespace {

struct OwnFiles {
  std::map<std::string, std::string> by_name;
};

}  // namespace

MachineFile::MachineFile(std::string name) : name_(std::move(name)) {
  const std::string_view machine = Setting("COMMPOOL_SIM_MACHINE");
  if (machine.empty()) return;
  // A process that may not open it, such as another user's, goes on alone.
  file_ = Fd(::open(Cat(machine, '/', name_).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  while (file_ && ::flock(file_.get(), LOCK_EX) < 0 && errno == EINTR) {
  }
}

// The length comes first, since truncating a file is slow on some file systems.
std::string MachineFile::ReadBytes() const {
  if (!file_) return Immortal<OwnFiles>().by_name[name_];
  std::size_t size = 0;
  CheckErrno(::pread(file_.get(), &size, sizeof size, 0), "pread");
  std::string bytes(size, '\0');
  CheckErrno(::pread(file_.get(), bytes.data(), size, sizeof size), "pread");
  return bytes;
}

void MachineFile::WriteBytes(std::string_view bytes) const {
  if (!file_) {
    Immortal<OwnFiles>().by_name[name_] = bytes;
    return;
  }
  const std::size_t size = bytes.size();
  std::string all(reinterpret_cast<const char*>(&size), sizeof size);
  all += bytes;
  CheckErrno(::pwrite(file_.get(), all.data(), all.size(), 0), "pwrite");
}

}  // namespace commpool::sim
