#include "daemon/record/record.h"

#include <fcntl.h>

#include <algorithm>
#include <vector>

#include "common/random.h"
#include "daemon/files.h"
#include "daemon/log.h"

namespace commpool::daemon {
namespace {

constexpr std::size_t kLeastRewriteBytes = 1 << 20;

void Encode(LeaseId id, const Ledger& ledger, const SlabStore& slabs, std::string& out) {
  const auto found = ledger.leases().find(id);
  if (found == ledger.leases().end()) return EncodeEnd(id, out);
  SavedLease saved = ledger.Save(found->second);
  saved.inode = slabs.Inode(found->second.slab);
  EncodeLease(saved, out);
}

// A restored lease starts as active, so expiry needs no entry.
bool OnlyExpiry(const Event& event) {
  const LeaseState state = event.lease.state;
  return event.cause != Cause::kGranted &&
         (state == LeaseState::kActive || state == LeaseState::kExpired);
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
  std::vector<LeaseId> changed;
  std::string bytes;
  for (const Effect& effect : effects) {
    if (const auto* event = std::get_if<Event>(&effect)) {
      if (!OnlyExpiry(*event)) changed.push_back(event->lease.id);
    } else if (const auto* amendment = std::get_if<Amendment>(&effect)) {
      changed.push_back(amendment->lease);
    } else if (const auto* opened = std::get_if<Opened>(&effect)) {
      changed.push_back(opened->lease.id);
    } else if (std::holds_alternative<NewRules>(effect)) {
      EncodeRules(ledger.policy().live, bytes);
    }
  }
  // Ends come before the grants that took their room, so a torn write never overcharges a pool.
  std::ranges::sort(changed, {},
                    [&](LeaseId id) { return std::pair(ledger.leases().contains(id), id); });
  changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
  for (const LeaseId id : changed) Encode(id, ledger, slabs, bytes);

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
  std::string bytes;
  EncodeHead(daemon_id_, boot_id_, ledger.last_lease(), bytes);
  EncodeRules(ledger.policy().live, bytes);
  for (const auto& [id, lease] : ledger.leases()) Encode(id, ledger, slabs, bytes);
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
