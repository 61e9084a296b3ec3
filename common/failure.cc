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

}  // namespace commpool
