#include "daemon/slabs/device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "daemon/base/cgroup.h"

namespace commpool::daemon {
namespace {

// Growing would pass the limit, and shrinking would kill whoever has the slab mapped.
constexpr int kSeals = F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL;

Fd Reopen(int fd, int access) {
  return Fd(CheckErrno(::open(Cat("/proc/self/fd/", fd).c_str(), access | O_CLOEXEC),
                       "cannot open a slab again"));
}

struct stat Inspect(int fd) {
  struct stat file{};
  CheckErrno(::fstat(fd, &file), "cannot inspect an fd");
  return file;
}

class Host final : public Device {
 public:
  using Device::Device;

  // Never touches the slab: a page is charged to the cgroup that touches it first.
  Fd CreateSlab(Bytes size) const override {
    Fd slab(CheckErrno(::memfd_create("commpool-slab", MFD_CLOEXEC | MFD_ALLOW_SEALING),
                       "cannot create a memfd"));
    CheckErrno(::ftruncate(slab.get(), static_cast<off_t>(size)), "cannot size a memfd");
    CheckErrno(::fcntl(slab.get(), F_ADD_SEALS, kSeals), "cannot seal a memfd");
    // A memfd's mode lets anyone who has an fd of it open another for writing.
    CheckErrno(::fchmod(slab.get(), 0600), "cannot set the mode of a memfd");
    return slab;
  }

  std::uint64_t InodeOf(int slab) const override { return Inspect(slab).st_ino; }

  Fd Recognize(Fd fd, Bytes size, std::uint64_t inode) const override {
    // The seals first: any other kind of file could make fstat block.
    const int seals = ::fcntl(fd.get(), F_GET_SEALS);
    if (seals < 0 || (seals & kSeals) != kSeals || InodeOf(fd.get()) != inode ||
        static_cast<Bytes>(Inspect(fd.get()).st_size) != size) {
      throw Failure(Code::kInvalidArgument, "the fd is not that of the lease's slab");
    }
    return Reopen(fd.get(), O_RDWR);
  }

  Fd ForReading(int slab) const override { return Reopen(slab, O_RDONLY); }

  std::filesystem::path Node() const override { return {}; }
};

}  // namespace

void Device::CheckAccess(int fd) const {
  const std::string node = Node();
  const auto refuse = [&](const std::string& reason) {
    return Failure(Code::kPermissionDenied, "cannot use ", info_.name, ": ", reason);
  };
  struct stat wanted{};
  if (::stat(node.c_str(), &wanted) != 0 || !S_ISCHR(wanted.st_mode)) {
    throw refuse(Cat("the daemon finds no device at ", node, "."))
        .WithAdvice("Check its --device-nodes.");
  }
  struct stat shown{};
  if (::fstat(fd, &shown) != 0 || !S_ISCHR(shown.st_mode) || shown.st_rdev != wanted.st_rdev) {
    throw refuse(Cat("the fd that was shown is not ", node));
  }
  // O_PATH needs no permission on the file, so it proves nothing.
  const int flags = CheckErrno(::fcntl(fd, F_GETFL), "cannot inspect an fd");
  if ((flags & O_PATH) != 0 || (flags & O_ACCMODE) != O_RDWR) {
    throw refuse(Cat(node, " was not opened for reading and writing"));
  }
}

std::unique_ptr<Device> HostDevice() {
  const auto page = static_cast<Bytes>(::sysconf(_SC_PAGESIZE));
  const Bytes total = std::min(page * static_cast<Bytes>(::sysconf(_SC_PHYS_PAGES)),
                               SharedMemoryLimit().value_or(kMaxSize));
  return std::make_unique<Host>(DeviceInfo{"host", "host memory", total, page, /*is_gpu=*/false});
}

}  // namespace commpool::daemon
