#include "daemon/base/units.h"

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <map>
#include <optional>
#include <utility>

#include "common/failure.h"
#include "daemon/base/text.h"

namespace commpool::daemon {
namespace {

// Exact arithmetic, so that "1.5G" and "268435456" mean what they say to the byte.
using Wide = __uint128_t;

// Above every limit, and small enough to be multiplied by any unit.
constexpr Wide kHuge = Wide{1} << 64;

// A decimal number and the word after it.
struct Quantity {
  Wide whole = 0;  // Saturates at kHuge.
  Wide fraction = 0;
  Wide denominator = 1;
  std::string unit;  // In lower case.

  Wide Times(std::uint64_t factor) const {
    return whole * factor + fraction * factor / denominator;
  }
};

std::string_view TakeDigits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

std::optional<Quantity> ParseQuantity(std::string_view text) {
  text = Trimmed(text);
  const std::string_view whole = TakeDigits(text);
  std::string_view fraction;
  if (text.starts_with('.')) {
    text.remove_prefix(1);
    fraction = TakeDigits(text);
  }
  if (whole.empty() && fraction.empty()) return std::nullopt;

  Quantity quantity;
  for (const char digit : whole) {
    quantity.whole = std::min(quantity.whole * 10 + (digit - '0'), kHuge);
  }
  for (const char digit : fraction.substr(0, 18)) {
    quantity.fraction = quantity.fraction * 10 + (digit - '0');
    quantity.denominator *= 10;
  }
  quantity.unit = Folded(text);
  return quantity;
}

std::optional<Bytes> SizeUnit(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const std::size_t index = std::string_view("kmgt").find(unit[0]);
  const std::string_view suffix = unit.substr(1);
  if (index == std::string_view::npos) return std::nullopt;
  if (!suffix.empty() && suffix != "i" && suffix != "ib" && suffix != "b") return std::nullopt;
  Bytes factor = 1;
  for (std::size_t i = 0; i <= index; ++i) factor *= suffix == "b" ? 1000 : 1024;
  return factor;
}

Bytes ParseSize(std::string_view text) {
  const std::optional<Quantity> quantity = ParseQuantity(text);
  const std::optional<Bytes> unit = quantity ? SizeUnit(quantity->unit) : std::nullopt;
  if (!unit || (*unit == 1 && quantity->fraction != 0)) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is not a size: expected whole bytes, ",
                  "a unit as in 512MiB or 1.5G, or a percentage as in 25%");
  }
  const Wide size = quantity->Times(*unit);
  if (size > kMaxSize) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too large: the most is ",
                  FormatBytes(kMaxSize));
  }
  return static_cast<Bytes>(size);
}

std::optional<Duration> DurationUnit(std::string_view unit) {
  using namespace std::chrono_literals;
  const std::map<std::string_view, Duration> units = {
      {"ms", 1ms},    {"msec", 1ms}, {"millisecond", 1ms}, {"s", 1s},        {"sec", 1s},
      {"second", 1s}, {"m", 1min},   {"min", 1min},        {"minute", 1min}, {"h", 1h},
      {"hr", 1h},     {"hour", 1h},  {"d", 24h},           {"day", 24h}};
  if (unit.size() > 2 && unit.ends_with('s')) unit.remove_suffix(1);
  const auto found = units.find(unit);
  return found == units.end() ? std::nullopt : std::optional(found->second);
}

// The sum of terms such as "1h" and "30m", whose units must fall.
std::optional<Wide> Nanoseconds(std::string_view text) {
  constexpr std::string_view kNumber = "0123456789.";
  Wide sum = 0;
  Duration last = Duration::max();
  do {
    const std::string_view term =
        text.substr(0, text.find_first_of(kNumber, text.find_first_not_of(kNumber)));
    const std::optional<Quantity> quantity = ParseQuantity(term);
    const std::optional<Duration> unit = quantity ? DurationUnit(quantity->unit) : std::nullopt;
    if (!unit || *unit >= std::exchange(last, *unit)) return std::nullopt;
    sum += quantity->Times(unit->count());
    text.remove_prefix(term.size());
  } while (!text.empty());
  return sum;
}

}  // namespace

Bytes ParseLimit(std::string_view text, Bytes total) {
  const std::optional<Quantity> quantity = ParseQuantity(text);
  if (!quantity || quantity->unit != "%") return ParseSize(text);
  if (quantity->whole > 100 || (quantity->whole == 100 && quantity->fraction != 0)) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too large: the most is 100%");
  }
  return static_cast<Bytes>(quantity->Times(total) / 100);
}

Duration ParseDuration(std::string_view text) {
  const std::optional<Quantity> quantity = ParseQuantity(text);
  if (quantity && quantity->unit.empty() && quantity->whole == 0 && quantity->fraction == 0) {
    return Duration::zero();
  }
  const std::optional<Wide> nanoseconds = Nanoseconds(Trimmed(text));
  if (!nanoseconds) {
    throw Failure(Code::kInvalidArgument, Quoted(text),
                  " is not a duration: expected a unit, as in 250ms, 10s, 1.5m or 2h");
  }
  if (*nanoseconds > static_cast<Wide>(kMaxDuration.count())) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too long: the most is 365d");
  }
  return Duration(static_cast<Duration::rep>(*nanoseconds));
}

Duration ParseAtLeast(std::string_view text, Duration least) {
  const Duration duration = ParseDuration(text);
  if (duration < least) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too short: the least is ",
                  FormatDuration(least));
  }
  return duration;
}

std::string FormatDuration(Duration duration) {
  const auto milliseconds = std::chrono::round<std::chrono::milliseconds>(duration).count();
  if (milliseconds > 0 && milliseconds < 1000) return Cat(milliseconds, "ms");
  return Cat(std::setprecision(12), static_cast<double>(milliseconds) / 1000, "s");
}

}  // namespace commpool::daemon
