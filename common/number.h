// Whole numbers in text.
#pragma once

#include <charconv>
#include <limits>
#include <optional>
#include <string_view>

namespace commpool {

// Nullopt unless all of `text` is a decimal number in that range.
template <typename T>
std::optional<T> ToNumber(std::string_view text, T least = 0,
                          T most = std::numeric_limits<T>::max()) {
  T number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  return whole && number >= least && number <= most ? std::optional(number) : std::nullopt;
}

}  // namespace commpool
