#include "daemon/base/text.h"

#include <absl/strings/ascii.h>
#include <utf8.h>

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <optional>

#include "common/packet_socket.h"

namespace commpool::daemon {
namespace {

struct Character {
  std::uint32_t code;
  std::size_t bytes;
};

// The first character of `text`, which is not empty, or nullopt if it is not UTF-8.
std::optional<Character> Decode(std::string_view text) {
  const std::string_view start = text.substr(0, 4);
  auto end = start.begin();
  if (utf8::find_invalid(start.begin(), start.end()) == end) return std::nullopt;
  const std::uint32_t code = utf8::unchecked::next(end);
  return Character{code, static_cast<std::size_t>(end - start.begin())};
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
  if (!utf8::is_valid(label)) {
    throw Failure(Code::kInvalidArgument, what, " ", Quoted(label), " is not UTF-8");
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

std::string_view Trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::string Folded(std::string_view text) {
  return absl::AsciiStrToLower(std::string(Trimmed(text)));
}

}  // namespace commpool::daemon
