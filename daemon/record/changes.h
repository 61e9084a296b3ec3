// Which entries keep a record up to date with a ledger. Pure.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "daemon/ledger/ledger.h"

namespace commpool::daemon {

using InodeOf = std::function<std::uint64_t(SlabId)>;

// A whole record.
std::string EncodeLedger(std::uint64_t daemon_id, std::string_view boot_id, const Ledger& ledger,
                         const InodeOf& inode_of);

// What to append for `effects`, which have just been taken from `ledger`.
std::string EncodeChanges(const Effects& effects, const Ledger& ledger, const InodeOf& inode_of);

}  // namespace commpool::daemon
