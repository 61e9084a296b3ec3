#include "daemon/units.h"

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <iomanip>
#include <map>
#include <optional>

#include "common/failure.h"
#include "daemon/text.h"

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

std::string_view Trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::string_view TakeDigits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

std::optional<Quantity> ParseQuantity(std::string_view text) {
  text = Trim(text);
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
  for (const unsigned char letter : Trim(text)) {
    quantity.unit += static_cast<char>(std::tolower(letter));
  }
  return quantity;
}

std::optional<Bytes> SizeUnit(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t index = std::string_view("kmgt").find(unit[0]);
  const std::string_view suffix = unit.substr(1);
  if (index == std::string_view::npos) return std::nullopt;
  if (!suffix.empty() && suffix != "i" && suffix != "ib" && suffix != "b") return std::nullopt;
  Bytes factor = 1;
  for (std::size_t i = 0; i <= index; ++i) factor *= suffix == "b" ? 1000 : 1024;
  return factor;
}

Bytes ParseSize(std::string_view text, const char* examples) {
  const std::optional<Quantity> quantity = ParseQuantity(text);
  const std::optional<Bytes> unit = quantity ? SizeUnit(quantity->unit) : std::nullopt;
  if (!unit || (*unit == 1 && quantity->fraction != 0)) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is not a size: expected ", examples);
  }
  const Wide size = quantity->Times(*unit);
  if (size > kMaxSize) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too large: the most is ",
                  FormatBytes(kMaxSize));
  }
  return static_cast<Bytes>(size);
}

}  // namespace

Bytes ParseSize(std::string_view text) {
  return ParseSize(text, "whole bytes, or a unit as in 512MiB or 1.5G");
}

Bytes ParseLimit(std::string_view text, Bytes total) {
  const std::optional<Quantity> quantity = ParseQuantity(text);
  if (!quantity || quantity->unit != "%") {
    return ParseSize(text, "whole bytes, a unit as in 512MiB or 1.5G, or a percentage as in 25%");
  }
  if (quantity->whole > 100 || (quantity->whole == 100 && quantity->fraction != 0)) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too large: the most is 100%");
  }
  return static_cast<Bytes>(quantity->Times(total) / 100);
}

Duration ParseDuration(std::string_view text) {
  using namespace std::chrono_literals;
  const std::map<std::string, Duration> units = {{"ms", 1ms},   {"s", 1s}, {"m", 1min},
                                                 {"min", 1min}, {"h", 1h}, {"d", 24h}};
  const std::optional<Quantity> quantity = ParseQuantity(text);
  if (quantity && quantity->unit.empty() && quantity->whole == 0 && quantity->fraction == 0) {
    return Duration::zero();
  }
  if (!quantity || !units.contains(quantity->unit)) {
    throw Failure(Code::kInvalidArgument, Quoted(text),
                  " is not a duration: expected a unit, as in 250ms, 10s, 1.5m or 2h");
  }
  const Wide nanoseconds = quantity->Times(units.at(quantity->unit).count());
  if (nanoseconds > static_cast<Wide>(kMaxDuration.count())) {
    throw Failure(Code::kInvalidArgument, Quoted(text), " is too long: the most is 365d");
  }
  return Duration(static_cast<Duration::rep>(nanoseconds));
}

std::string FormatDuration(Duration duration) {
  const auto milliseconds = std::chrono::round<std::chrono::milliseconds>(duration).count();
  if (milliseconds > 0 && milliseconds < 1000) return Cat(milliseconds, "ms");
  return Cat(std::setprecision(12), static_cast<double>(milliseconds) / 1000, "s");
}

}  // namespace commpool::daemon
