// The one exception that commpool's own code throws. It never crosses the C ABI or a socket.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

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

// Refers to anything that a stream can print. With it, the code that builds a string is compiled
// once, and not for each list of arguments.
class Piece {
 public:
  template <typename T>
  explicit Piece(const T& value)
      : value_(&value), print_([](std::ostream& out, const void* erased) {
          out << *static_cast<const T*>(erased);
        }) {}
  explicit Piece(const char* text);
  explicit Piece(std::ios_base& (*manipulator)(std::ios_base&));

  static std::string Join(std::initializer_list<Piece> pieces);

 private:
  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

// Joins the printed forms of `parts`. Abseil's StrCat cannot be linked into the client library.
template <typename... Parts>
std::string Cat(const Parts&... parts) {
  return Piece::Join({Piece(parts)...});
}

class Failure : public std::runtime_error {
 public:
  // The message is the parts, joined. It says what failed, with numbers.
  template <typename... Parts>
  explicit Failure(Code code, const Parts&... parts)
      : std::runtime_error(Cat(parts...)),
        code_(code),
        cause_size_(std::string_view(what()).size()) {}

  Code code() const { return code_; }

  // A copy that also says what to do, in place of any advice that this has. Its what() is the cause
  // and then the advice, so both are whole sentences.
  Failure WithAdvice(std::string_view advice) const;
  // A copy whose cause begins with the parts of `context`. It keeps the advice.
  template <typename... Parts>
  Failure Within(const Parts&... context) const {
    return Failure(code_, context..., cause()).WithAdvice(advice());
  }
  std::string_view cause() const { return {what(), cause_size_}; }
  std::string_view advice() const;

  // Whether it was the GPU's driver that had no memory, and not a pool's limit or a quota.
  bool device_full() const { return device_full_; }
  Failure&& SetDeviceFull(bool full) && {
    device_full_ = full;
    return std::move(*this);
  }

 private:
  Code code_;
  std::size_t cause_size_;
  bool device_full_ = false;
};

// Runs `call`, whose failure the caller has a reason to ignore. Returns whether it succeeded.
bool Quietly(const auto& call) {
  try {
    call();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace commpool
