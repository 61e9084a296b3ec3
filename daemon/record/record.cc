#include "daemon/record/record.h"

#include <fcntl.h>

#include <algorithm>

#include "common/random.h"
#include "daemon/files.h"
#include "daemon/log.h"
#include "daemon/record/changes.h"

namespace commpool::daemon {
namespace {

constexpr std::size_t kLeastRewriteBytes = 1 << 20;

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
    throw Failure(failure.code(), "cannot use ", path_, ": ", failure.what(),
                  ". Without it the daemon would not count what stopped processes hold; if there "
                  "are none, remove it.");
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
    if (!file_ || size_ + bytes.size() > rewrite_at_) {
      Rewrite(ledger, slabs);
    } else {
      Write(file_, bytes);
      size_ += bytes.size();
    }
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

void Record::Rewrite(const Ledger& ledger, const SlabStore& slabs) {
  file_ = Fd();  // First, so that a daemon with no fd to spare can still do this.
  const std::filesystem::path fresh = Cat(path_.native(), ".new");
  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW;
  Fd file(CheckErrno(::open(fresh.c_str(), kFlags, 0600), "cannot create ", fresh));
  const std::string bytes = EncodeLedger(daemon_id_, boot_id_, ledger, InodesIn(slabs));
  Write(file, bytes);
  CheckErrno(::rename(fresh.c_str(), path_.c_str()), "cannot replace ", path_);
  file_ = std::move(file);
  size_ = bytes.size();
  rewrite_at_ = std::max(kLeastRewriteBytes, 4 * size_);
}

void Record::Write(const Fd& file, std::string_view bytes) const {
  while (!bytes.empty()) {
    bytes.remove_prefix(
        CheckErrno(::write(file.get(), bytes.data(), bytes.size()), "cannot write ", path_));
  }
}

}  // namespace commpool::daemon
