// The bytes of DIR/record: the line "commpool record 2", whose number is the format's version, and
// then entries of record.proto. Each follows its length and its CRC-32, both of four bytes and
// little-endian. So a write that a kill cuts short spoils only its own entry. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "daemon/ledger/accounts.h"

namespace commpool::daemon {

inline constexpr int kRecordVersion = 2;

struct RecordContents {
  std::uint64_t daemon_id = 0;  // 0 if not even the first entry is whole.
  std::string boot_id;
  Accounts accounts;
  std::size_t ignored_bytes = 0;  // Those from the first damage on.
};

// Reads whatever is whole, of this version or an earlier one. Throws only kUnsupported, for a later
// version.
RecordContents DecodeRecord(std::string_view bytes);

// Each appends to `out`. The head comes first.
void EncodeHead(std::uint64_t daemon_id, std::string_view boot_id, std::uint64_t last_lease,
                std::string& out);
void EncodeLease(const SavedLease& saved, std::string& out);
void EncodeWaiter(const SavedLease& saved, std::string& out);
void EncodeEnd(LeaseId lease, std::string& out);
void EncodeRules(const Rules& rules, std::string& out);

}  // namespace commpool::daemon
