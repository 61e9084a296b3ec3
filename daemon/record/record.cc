#include "daemon/record/record.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/random.h"
#include "daemon/base/files.h"
#include "daemon/base/log.h"
#include "daemon/record/changes.h"

namespace commpool::daemon {
namespace {

constexpr std::size_t kLeastRewriteBytes = 64 << 10;
constexpr std::size_t kMostGrowth = 4;
constexpr int kWriting = O_WRONLY | O_CLOEXEC | O_NOFOLLOW;

InodeOf InodesIn(const SlabStore& slabs) {
  return [&slabs](SlabId slab) { return slabs.Inode(slab); };
}

}  // namespace

Record::Record(std::filesystem::path path)
    : path_(std::move(path)), boot_id_(ReadFile("/proc/sys/kernel/random/boot_id").value_or("")) {
  RecordContents contents;
  try {
    contents = DecodeRecord(ReadFile(path_).value_or(""));
  } catch (const Failure& failure) {
    throw Failure(failure.code(), "cannot use ", path_, ": ", failure.what(), ".")
        .WithAdvice(
            "Without it the daemon would not count what stopped processes hold; if there are none, "
            "remove it.");
  }
  if (contents.ignored_bytes > 0) {
    Log(Level::kWarning, "ignoring the last ", contents.ignored_bytes, " bytes of ", path_,
        ", which are cut short or damaged. Holders will claim what it lacks as they reconnect.");
  }
  if (contents.boot_id != boot_id_) contents = {};  // Its pids mean nothing now.
  daemon_id_ = contents.daemon_id != 0 ? contents.daemon_id : RandomId();
  accounts_ = std::move(contents.accounts);
}

std::optional<Failure> Record::Update(const Effects& effects, const Ledger& ledger,
                                      const SlabStore& slabs) {
  const std::string bytes = EncodeChanges(effects, ledger, InodesIn(slabs));
  try {
    const std::size_t size = size_ + bytes.size();
    const bool stale = size > kMostGrowth * size_when_whole_ ||
                       kMostGrowth * ledger.leases().size() < leases_when_whole_;
    if (!file_ || (stale && size > kLeastRewriteBytes) || !Append(bytes)) Rewrite(ledger, slabs);
    if (std::exchange(failing_, false)) Log(Level::kInfo, path_, " is up to date again");
    return std::nullopt;
  } catch (const Failure& failure) {
    file_ = Fd();
    if (!std::exchange(failing_, true)) {
      Log(Level::kError, failure.what(), ". Nothing is granted until it can be written.");
    }
    return Failure(failure.code(), "the daemon cannot record the lease: ", failure.what());
  }
}

// If it fails, the whole may still fit: it has no dead entries.
bool Record::Append(std::string_view bytes) {
  if (!Quietly([&] { Write(file_, bytes); })) return false;
  size_ += bytes.size();
  return true;
}

void Record::Rewrite(const Ledger& ledger, const SlabStore& slabs) {
  file_ = Fd();  // First, so that a daemon with no fd to spare can still do this.
  const std::string bytes = EncodeLedger(daemon_id_, boot_id_, ledger, InodesIn(slabs));
  const std::filesystem::path fresh = Cat(path_.native(), ".new");
  try {
    Fd file(CheckErrno(::open(fresh.c_str(), kWriting | O_CREAT | O_TRUNC, 0600), "cannot create ",
                       fresh));
    Write(file, bytes);
    CheckErrno(::rename(fresh.c_str(), path_.c_str()), "cannot replace ", path_);
    file_ = std::move(file);
  } catch (const Failure&) {
    ::unlink(fresh.c_str());
    std::error_code unknown;
    const bool full = std::filesystem::space(path_, unknown).available < bytes.size();
    if (!full || !Overwrite(bytes)) throw;
  }
  size_ = size_when_whole_ = bytes.size();
  leases_when_whole_ = ledger.leases().size();
}

// On a full disk the old record may hold the only room there is. It is only replaced by one that
// fits in it, so the write cannot fail halfway.
bool Record::Overwrite(std::string_view bytes) {
  Fd file(::open(path_.c_str(), kWriting));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || status.st_size < std::ssize(bytes))
    return false;
  Write(file, bytes);
  CheckErrno(::ftruncate(file.get(), std::ssize(bytes)), "cannot shorten ", path_);
  file_ = std::move(file);
  return true;
}

void Record::Write(const Fd& file, std::string_view bytes) const {
  while (!bytes.empty()) {
    bytes.remove_prefix(
        CheckErrno(::write(file.get(), bytes.data(), bytes.size()), "cannot write ", path_));
  }
}

}  // namespace commpool::daemon
