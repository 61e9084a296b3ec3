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

// "4096", "512MiB", "2G", "8 gib", "1.5G", or a percentage of `total` such as "25%". K, M, G and T
// are powers of 1024, as KiB to TiB are; KB to TB are powers of 1000. At most kMaxSize.
Bytes ParseLimit(std::string_view text, Bytes total);

// "250ms", "10s", "1.5m", "2h", "1d", "90 seconds", "1h30m", or "0". At most kMaxDuration.
Duration ParseDuration(std::string_view text);

// The same, and at least `least`.
Duration ParseAtLeast(std::string_view text, Duration least);

// "250ms", "10s", "2.5s".
std::string FormatDuration(Duration duration);

}  // namespace commpool::daemon
