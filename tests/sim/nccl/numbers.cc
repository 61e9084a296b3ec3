#include "tests/sim/nccl/numbers.h"

#include <nccl.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "tests/sim/driver/core.h"

namespace commpool::sim {
namespace {

// The upper half of a float.
class Bfloat16 {
 public:
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // To even.
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16); }

 private:
  std::uint16_t bits_ = 0;
};

// Calls `visit<Stored, Computed>()`.
template <typename Visit>
void WithType(int type, Visit visit) {
  const auto as = [&]<typename T>(T) { visit.template operator()<T, T>(); };
  switch (type) {
    case ncclInt8:
      return as(std::int8_t{0});
    case ncclUint8:
      return as(std::uint8_t{0});
    case ncclInt32:
      return as(std::int32_t{0});
    case ncclUint32:
      return as(std::uint32_t{0});
    case ncclInt64:
      return as(std::int64_t{0});
    case ncclUint64:
      return as(std::uint64_t{0});
    case ncclFloat16:
      return visit.template operator()<_Float16, float>();
    case ncclBfloat16:
      return visit.template operator()<Bfloat16, float>();
    case ncclFloat32:
      return as(0.0F);
    case ncclFloat64:
      return as(0.0);
    default:
      throw Refusal{ncclInvalidArgument};
  }
}

template <typename Stored, typename Computed>
Computed Load(const void* address) {
  Stored value;
  std::memcpy(static_cast<void*>(&value), address, sizeof value);
  return static_cast<Computed>(value);
}

template <typename T>
T Combine(int reduction, T total, T value) {
  if (reduction == ncclMax) return std::max(total, value);
  if (reduction == ncclMin) return std::min(total, value);
  return static_cast<T>(reduction == ncclProd ? total * value : total + value);
}

}  // namespace

std::size_t SizeOf(int type) {
  std::size_t size = 1;
  if (type == ncclFloat8e4m3 || type == ncclFloat8e5m2) return size;
  WithType(type, [&]<typename Stored, typename>() { size = sizeof(Stored); });
  return size;
}

double ValueAt(int type, const void* address) {
  double value = 0;
  WithType(type, [&]<typename Stored, typename Computed>() {
    value = static_cast<double>(Load<Stored, Computed>(address));
  });
  return value;
}

void Reduce(const Signature& signature, bool symmetric, const std::vector<Mesh::Input>& inputs,
            std::size_t skip, std::span<std::byte> output) {
  const std::size_t ranks = inputs.size();
  WithType(signature.type, [&]<typename Stored, typename Computed>() {
    const auto round = [&](auto value) {
      const auto computed = static_cast<Computed>(value);
      return symmetric ? computed : static_cast<Computed>(static_cast<Stored>(computed));
    };
    const bool averages = signature.reduction == ncclAvg;
    const bool divides_last = averages && (symmetric || std::is_integral_v<Stored>);
    const Computed factor = round(averages && !divides_last ? 1.0 / static_cast<double>(ranks)
                                                            : signature.factor.value_or(1));
    for (std::size_t at = 0; at < output.size(); at += sizeof(Stored)) {
      Computed total{};
      for (std::size_t i = 0; i < ranks; ++i) {
        const Mesh::Input& input = inputs[symmetric ? ranks - 1 - i : i];
        const Computed value = round(factor * Load<Stored, Computed>(&input.bytes[skip + at]));
        total = i == 0 ? value : round(Combine(signature.reduction, total, value));
      }
      if (divides_last) total = static_cast<Computed>(total / static_cast<Computed>(ranks));
      const auto result = static_cast<Stored>(total);
      std::memcpy(&output[at], &result, sizeof result);
    }
  });
}

}  // namespace commpool::sim
