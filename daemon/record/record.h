// DIR/record: what the next daemon must know before any holder has spoken to it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "common/posix.h"
#include "daemon/ledger/ledger.h"
#include "daemon/record/record_format.h"
#include "daemon/slabs/slab_store.h"

namespace commpool::daemon {

// Appends each change, and writes the whole anew once most of the file is out of date. It never
// syncs: what a power cut could lose, the reboot has ended anyway.
class Record {
 public:
  // Reads what the last daemon left. Throws if that cannot be read, or is of a later version.
  explicit Record(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t daemon_id() const { return daemon_id_; }
  Accounts TakeAccounts() { return std::move(accounts_); }

  // Writes what `effects` have changed. After a failure, each call tries to write the whole.
  std::optional<Failure> Update(const Effects& effects, const Ledger& ledger,
                                const SlabStore& slabs);

  // Makes the next Update() write the whole, to a new file.
  void Reopen() { file_ = Fd(); }

 private:
  bool Append(std::string_view bytes);
  void Rewrite(const Ledger& ledger, const SlabStore& slabs);
  bool Overwrite(std::string_view bytes);
  void Write(const Fd& file, std::string_view bytes) const;

  const std::filesystem::path path_;
  const std::string boot_id_;
  std::uint64_t daemon_id_ = 0;
  Accounts accounts_;
  Fd file_;  // None unless it is up to date.
  std::size_t size_ = 0;
  // As of the last time that the whole was written.
  std::size_t size_when_whole_ = 0;
  std::size_t leases_when_whole_ = 0;
  bool failing_ = false;
};

}  // namespace commpool::daemon
