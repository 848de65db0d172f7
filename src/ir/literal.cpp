#include "ir/literal.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ir/text.h"

namespace envoi::ir {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::uint64_t kHalfSign = 0x8000;

struct HalfFormat {
  int fraction_bits;
  int min_exponent;

  [[nodiscard]] std::uint64_t infinity() const {
    return (kHalfSign - 1) >> fraction_bits << fraction_bits;
  }
};

HalfFormat half_format(DType dtype) {
  return dtype == DType::Float16 ? HalfFormat{10, -14} : HalfFormat{7, -126};
}

/// Rounds once, straight from the double.
std::uint64_t encode_half(const HalfFormat& format, double value) {
  const std::uint64_t sign = std::signbit(value) ? kHalfSign : 0;
  if (!std::isfinite(value)) {
    const std::uint64_t quiet = std::isnan(value) ? 1U << (format.fraction_bits - 1) : 0;
    return sign | format.infinity() | quiet;
  }
  const int exponent = std::max(std::ilogb(value), format.min_exponent);
  const double significand =
      std::rint(std::ldexp(std::abs(value), format.fraction_bits - exponent));
  // The leading bit of the significand carries into the exponent field, as does rounding up.
  const auto field = static_cast<std::uint64_t>(exponent - format.min_exponent);
  const auto bits = (field << format.fraction_bits) + static_cast<std::uint64_t>(significand);
  return sign | std::min(bits, format.infinity());
}

double decode_half(const HalfFormat& format, std::uint64_t bits) {
  const std::uint64_t magnitude = bits & (kHalfSign - 1);
  double value = magnitude == format.infinity() ? kInfinity : std::nan("");
  if (magnitude < format.infinity()) {
    const int field = std::max(static_cast<int>(magnitude >> format.fraction_bits) - 1, 0);
    const auto significand =
        magnitude - (static_cast<std::uint64_t>(field) << format.fraction_bits);
    value = std::ldexp(static_cast<double>(significand),
                       field + format.min_exponent - format.fraction_bits);
  }
  return (bits & kHalfSign) != 0 ? -value : value;
}

int unused_bits(DType dtype) {
  return 64 - 8 * static_cast<int>(dtype_size(dtype));
}

}  // namespace

Literal make_literal(DType dtype, double value) {
  switch (dtype) {
    case DType::Bool:
      return {dtype, value != 0 ? 1U : 0U};
    case DType::Float16:
    case DType::BFloat16:
      return {dtype, encode_half(half_format(dtype), value)};
    case DType::Float32:
      return {dtype, std::bit_cast<std::uint32_t>(static_cast<float>(value))};
    case DType::Float64:
      return {dtype, std::bit_cast<std::uint64_t>(value)};
    default:
      require(value == std::trunc(value) && value >= -0x1p63 && value < 0x1p63, value,
              " is not a value of ", dtype);
      return make_integer_literal(dtype, static_cast<std::int64_t>(value));
  }
}

Literal make_integer_literal(DType dtype, std::int64_t value) {
  require(!is_complex(dtype), "a literal is real");
  if (dtype == DType::Float32) {
    return make_literal(dtype, static_cast<float>(value));
  }
  if (!is_integer(dtype)) {
    return make_literal(dtype, static_cast<double>(value));
  }
  return {dtype, static_cast<std::uint64_t>(value) << unused_bits(dtype) >> unused_bits(dtype)};
}

double to_double(const Literal& literal) {
  switch (literal.dtype) {
    case DType::Float16:
    case DType::BFloat16:
      return decode_half(half_format(literal.dtype), literal.bits);
    case DType::Float32:
      return std::bit_cast<float>(static_cast<std::uint32_t>(literal.bits));
    case DType::Float64:
      return std::bit_cast<double>(literal.bits);
    case DType::UInt64:
      return static_cast<double>(literal.bits);
    default:
      return static_cast<double>(to_integer(literal));
  }
}

std::int64_t to_integer(const Literal& literal) {
  const int shift = is_signed_integer(literal.dtype) ? unused_bits(literal.dtype) : 0;
  return static_cast<std::int64_t>(literal.bits << shift) >> shift;
}

Literal identity_of(Reduction kind, DType dtype) {
  if (kind == Reduction::Sum || kind == Reduction::Product) {
    return make_integer_literal(dtype, kind == Reduction::Sum ? 0 : 1);
  }
  const bool highest = kind == Reduction::Minimum || kind == Reduction::ArgMinimum;
  if (is_float(dtype)) {
    return make_literal(dtype, highest ? kInfinity : -kInfinity);
  }
  if (is_signed_integer(dtype)) {
    const std::int64_t largest = std::numeric_limits<std::int64_t>::max() >> unused_bits(dtype);
    return make_integer_literal(dtype, highest ? largest : -largest - 1);
  }
  return make_integer_literal(dtype, highest ? -1 : 0);
}

}  // namespace envoi::ir
