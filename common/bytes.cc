#include "common/bytes.h"

#include <array>
#include <iomanip>

#include "common/failure.h"

namespace commpool {

void CheckSize(Bytes size) {
  if (size == 0) throw Failure(Code::kInvalidArgument, "size must be at least 1 byte, not 0");
  if (size > kMaxSize) {
    throw Failure(Code::kInvalidArgument, "size ", size, " is too large: the most is ",
                  FormatBytes(kMaxSize));
  }
}

std::string FormatBytes(Bytes size) {
  if (size < 1024) return Cat(size, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(size) / 1024;
  std::size_t unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;  // Never print "1024.0".
  return Cat(std::fixed, std::setprecision(1), value, " ", kUnits.at(unit));
}

}  // namespace commpool
