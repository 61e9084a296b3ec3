// The one exception that commpool's own code throws. It never crosses the C ABI or a socket.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace commpool {

// The numbers are those of commpool_status and of ErrorCode in session.proto.
enum class Code {
  kInvalidArgument = 1,
  kNotFound = 2,
  kOutOfMemory = 3,
  kTimeout = 4,
  kUnavailable = 5,
  kRankMismatch = 6,
  kFailedPrecondition = 7,
  kPermissionDenied = 8,
  kUnsupported = 9,
  kInternal = 10,
  kAlreadyExists = 11,
};

// A newer peer may know codes that this build does not.
constexpr Code ToCode(std::int64_t number) {
  const bool known = number >= 1 && number <= static_cast<int>(Code::kAlreadyExists);
  return known ? static_cast<Code>(number) : Code::kInternal;
}

// Joins the printed forms of `parts`. Abseil's StrCat cannot be linked into the client library.
template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

class Failure : public std::runtime_error {
 public:
  // The message is the parts, joined. It says what failed, with numbers, and what to do.
  template <typename... Parts>
  explicit Failure(Code code, const Parts&... parts)
      : std::runtime_error(Cat(parts...)), code_(code) {}

  Code code() const { return code_; }

 private:
  Code code_;
};

}  // namespace commpool
