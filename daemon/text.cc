#include "daemon/text.h"

#include <array>
#include <bit>
#include <cstdint>
#include <iomanip>
#include <optional>

#include "common/failure.h"
#include "common/packet_socket.h"

namespace commpool::daemon {
namespace {

struct Character {
  std::uint32_t code;
  std::size_t bytes;
};

// The first character of `text`, which is not empty, or nullopt if it is not UTF-8.
std::optional<Character> Decode(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text[0]);
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return Character{lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return std::nullopt;
  std::uint32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return std::nullopt;
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::array<std::uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kSmallest[bytes] || code > 0x10ffff || surrogate) return std::nullopt;
  return Character{code, bytes};
}

bool IsControl(std::uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) ||
         (code >= 0x2028 && code <= 0x202e) ||  // Line separators and direction overrides.
         (code >= 0x2066 && code <= 0x2069);    // Direction isolates.
}

std::string Escape(const char* prefix, int digits, std::uint32_t code) {
  return Cat(prefix, std::hex, std::setfill('0'), std::setw(digits), code);
}

}  // namespace

void CheckLabel(std::string_view what, std::string_view label) {
  if (label.size() > kMaxLabelBytes) {
    throw Failure(Code::kInvalidArgument, what, " is too long: it has ", label.size(),
                  " bytes and the most is ", kMaxLabelBytes);
  }
  for (std::string_view rest = label; !rest.empty();) {
    const std::optional<Character> next = Decode(rest);
    if (!next) throw Failure(Code::kInvalidArgument, what, " ", Quoted(label), " is not UTF-8");
    rest.remove_prefix(next->bytes);
  }
}

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    const std::optional<Character> next = Decode(text);
    if (next && !IsControl(next->code)) {
      printable += text.substr(0, next->bytes);
    } else if (text[0] == '\n') {
      printable += "\\n";
    } else if (next && next->bytes > 1) {
      printable += Escape("\\u", 4, next->code);
    } else {
      printable += Escape("\\x", 2, static_cast<std::uint8_t>(text[0]));
    }
    text.remove_prefix(next ? next->bytes : 1);
  }
  return printable;
}

std::string Quoted(std::string_view text) { return Cat('"', Printable(text), '"'); }

}  // namespace commpool::daemon
