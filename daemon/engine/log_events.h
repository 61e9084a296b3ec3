// The log's line for each change of a lease's state, and the words that it shares with the metrics.
#pragma once

#include <array>
#include <string>

#include "daemon/engine/history.h"
#include "daemon/ledger/session_table.h"

namespace commpool::daemon {

// Each is in the order of its enum, whose numbers start at 1.
inline constexpr std::array kStateNames = {"active", "expired", "revoked", "draining", "released"};
inline constexpr std::array kCauseNames = {"granted", "released", "ttl_passed",  "disconnected",
                                           "resumed", "revoked",  "holder_died", "drained",
                                           "lost",    "shrunk",   "grown",       "holder_exited"};

template <typename Enum>
constexpr std::size_t IndexOf(Enum value) {
  return Number(value) - 1;
}

// Only copies the event. Its words are put together on the log's thread.
void LogEvent(const Event& event, const std::string& pool);

// The line for a wait that has ended, or for a refusal.
void LogEntryOf(const HistoryEntry& entry, const std::string& pool);

// The one line for a region's latest switch. Its hundreds of events are logged only at debug level.
void LogSwitch(const RegionUse& region, const Process& process, const std::string& pool);

}  // namespace commpool::daemon
