#include "common/failure.h"

#include <sstream>

namespace commpool {

Piece::Piece(const char* text)
    : value_(text), print_([](std::ostream& out, const void* erased) {
        out << static_cast<const char*>(erased);
      }) {}

Piece::Piece(std::ios_base& (*manipulator)(std::ios_base&))
    : value_(reinterpret_cast<const void*>(manipulator)),
      print_([](std::ostream& out, const void* erased) {
        out << reinterpret_cast<decltype(manipulator)>(const_cast<void*>(erased));
      }) {}

std::string Piece::Join(std::initializer_list<Piece> pieces) {
  std::ostringstream text;
  for (const Piece& piece : pieces) piece.print_(text, piece.value_);
  return std::move(text).str();
}

Failure Failure::WithAdvice(std::string_view advice) const {
  Failure advised(code_, cause(), advice.empty() ? "" : " ", advice);
  advised.cause_size_ = cause_size_;
  advised.device_full_ = device_full_;
  return advised;
}

std::string_view Failure::advice() const {
  const std::string_view rest = what() + cause_size_;
  return rest.empty() ? rest : rest.substr(1);
}

}  // namespace commpool
