// Sizes, percentages and durations, as people type them. Case and spaces do not matter. Every
// parser throws kInvalidArgument, saying what it expected.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "common/bytes.h"

namespace commpool::daemon {

using Duration = std::chrono::nanoseconds;

// The longest time to live or timeout. Sums of a few such durations cannot overflow.
inline constexpr Duration kMaxDuration = std::chrono::days(365);

// Without the spaces at its ends.
std::string_view Trimmed(std::string_view text);
// The same, in lower case.
std::string Folded(std::string_view text);

// "4096", "512MiB", "2G", "8 gib", "1.5G". K, M, G and T are powers of 1024, as KiB to TiB are;
// KB to TB are powers of 1000. At most kMaxSize.
Bytes ParseSize(std::string_view text);

// A size, or a percentage of `total` such as "25%".
Bytes ParseLimit(std::string_view text, Bytes total);

// "250ms", "10s", "1.5m", "2h", "1d", "90 seconds", "1h30m", or "0". At most kMaxDuration.
Duration ParseDuration(std::string_view text);

// "250ms", "10s", "2.5s".
std::string FormatDuration(Duration duration);

}  // namespace commpool::daemon
