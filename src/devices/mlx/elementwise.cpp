#include <numbers>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

using ir::ElementOp;

mx::array has_sign_bit(const mx::array& x) {
  return mx::less(mx::view(x, mx::int32), mx::array(0));
}

/// For float32.
mx::array copy_sign(const mx::array& magnitude, const mx::array& sign) {
  const mx::array sign_bit = mx::view(sign, mx::uint32) & mx::array(0x80000000U);
  return mx::view(mx::view(mx::abs(magnitude), mx::uint32) | sign_bit, mx::float32);
}

/// MLX's integer division floors.
mx::array truncated_quotient(const mx::array& a, const mx::array& b) {
  mx::array quotient = mx::floor_divide(a, b);
  if (mx::issubdtype(a.dtype(), mx::unsignedinteger)) {
    return quotient;
  }
  const mx::array zero = number(0, a);
  const mx::array remainder = a - quotient * b;
  const mx::array rounded_away = remainder != zero && (remainder < zero) != (a < zero);
  return quotient + mx::astype(rounded_away, a.dtype());
}

/// Metal leaves atan2(0, 0) undefined.
mx::array angle(const mx::array& y, const mx::array& x) {
  const mx::array zero = number(0, x);
  const mx::array at_origin = mx::where(has_sign_bit(x), number(std::numbers::pi, x), zero);
  return mx::where(x == zero && y == zero, copy_sign(at_origin, y), mx::arctan2(y, x));
}

/// Such as exp or asin.
mx::array library_function(ElementOp op, const mx::array& x, mx::Device device) {
  switch (op) {
    case ElementOp::Rsqrt:
      return mx::rsqrt(x, device);
    case ElementOp::Exp:
      return mx::exp(x, device);
    case ElementOp::Expm1:
      return mx::expm1(x, device);
    case ElementOp::Log:
      return mx::log(x, device);
    case ElementOp::Log1p:
      return mx::log1p(x, device);
    case ElementOp::Log2:
      return mx::log2(x, device);
    case ElementOp::Log10:
      return mx::log10(x, device);
    case ElementOp::Sin:
      return mx::sin(x, device);
    case ElementOp::Cos:
      return mx::cos(x, device);
    case ElementOp::Tan:
      return mx::tan(x, device);
    case ElementOp::Asin:
      return mx::arcsin(x, device);
    case ElementOp::Acos:
      return mx::arccos(x, device);
    case ElementOp::Atan:
      return mx::arctan(x, device);
    case ElementOp::Sinh:
      return mx::sinh(x, device);
    case ElementOp::Cosh:
      return mx::cosh(x, device);
    case ElementOp::Tanh:
      return mx::tanh(x, device);
    case ElementOp::Asinh:
      return mx::arcsinh(x, device);
    case ElementOp::Acosh:
      return mx::arccosh(x, device);
    case ElementOp::Atanh:
      return mx::arctanh(x, device);
    case ElementOp::Erf:
      return mx::erf(x, device);
    default:
      throw UnsupportedError(ir::text("the mlx device has no ", ir::info(op).name));
  }
}

/// x * sigmoid(gate).
mx::array gated(const mx::array& x, const mx::array& gate, mx::Device device) {
  const mx::array power = mx::exp(mx::negative(gate, device), device);
  return mx::divide(x, mx::add(number(1, x), power, device), device);
}

mx::array gelu(const mx::array& x, mx::Device device) {
  const mx::array scaled = mx::multiply(x, number(std::numbers::sqrt2 / 2, x), device);
  const mx::array gate = mx::add(number(1, x), mx::erf(scaled, device), device);
  return mx::multiply(mx::multiply(x, number(0.5, x), device), gate, device);
}

/// The tanh form of GELU as x * sigmoid(slope * (x + cubic * x^3)), which does not cancel.
mx::array gelu_tanh(const mx::array& x, mx::Device device) {
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const mx::array linear = mx::multiply(number(kSlope * kCubic, x), x, device);
  const mx::array factor = mx::add(number(kSlope, x), mx::multiply(linear, x, device), device);
  return gated(x, mx::multiply(x, factor, device), device);
}

/// The functions of one float that have no exact result.
mx::array transcendental(ElementOp op, const mx::array& x, mx::Device device) {
  switch (op) {
    case ElementOp::Sigmoid:
      return gated(number(1, x), x, device);
    case ElementOp::Silu:
      return gated(x, x, device);
    case ElementOp::Gelu:
      return gelu(x, device);
    case ElementOp::GeluTanh:
      return gelu_tanh(x, device);
    default:
      return library_function(op, x, device);
  }
}

mx::array unary(ElementOp op, const mx::array& x, mx::Device device) {
  switch (op) {
    case ElementOp::Negate:
      return mx::negative(x, device);
    case ElementOp::Abs:
      return mx::abs(x, device);
    case ElementOp::Invert:
      return x.dtype() == mx::bool_ ? mx::logical_not(x) : mx::bitwise_invert(x);
    case ElementOp::Sqrt:
      return mx::sqrt(x, device);
    case ElementOp::Floor:
      return mx::floor(x, device);
    case ElementOp::Ceil:
      return mx::ceil(x, device);
    case ElementOp::Trunc:
      return mx::where(mx::less(x, number(0, x), device), mx::ceil(x, device), mx::floor(x, device),
                       device);
    case ElementOp::Rint:
      return mx::round(x, device);
    default:
      return transcendental(op, x.dtype() == mx::float64 ? x : to_accurate_type(x), device);
  }
}

mx::array binary(ElementOp op, const mx::array& a, const mx::array& b, mx::Device device) {
  switch (op) {
    case ElementOp::Add:
      return mx::add(a, b, device);
    case ElementOp::Subtract:
      return mx::subtract(a, b, device);
    case ElementOp::Multiply:
      return mx::multiply(a, b, device);
    case ElementOp::Divide:
      return mx::divide(a, b, device);
    case ElementOp::Pow:
      return mx::power(a, b, device);
    // MLX's remainder takes the sign of the divisor, and is exact only where the signs agree.
    case ElementOp::Fmod:
      return copy_sign(mx::remainder(mx::abs(a), mx::abs(b)), a);
    case ElementOp::Atan2:
      return angle(a, b);
    case ElementOp::Minimum:
      return mx::minimum(a, b, device);
    case ElementOp::Maximum:
      return mx::maximum(a, b, device);
    case ElementOp::BitAnd:
      return a & b;
    case ElementOp::BitOr:
      return a | b;
    case ElementOp::BitXor:
      return a ^ b;
    case ElementOp::Equal:
      return mx::equal(a, b, device);
    case ElementOp::NotEqual:
      return mx::not_equal(a, b, device);
    case ElementOp::Less:
      return mx::less(a, b, device);
    case ElementOp::LessEqual:
      return mx::less_equal(a, b, device);
    case ElementOp::RawQuotient:
      return truncated_quotient(a, b);
    case ElementOp::RawShiftLeft:
      return mx::left_shift(a, b);
    case ElementOp::RawShiftRight:
      return mx::right_shift(a, b);
    default:
      throw UnsupportedError(ir::text("the mlx device has no ", ir::info(op).name));
  }
}

}  // namespace

mx::array elementwise(ElementOp op, const Arrays& operands, mx::Device device) {
  if (op == ElementOp::Select) {
    return mx::where(operands[0], operands[1], operands[2], device);
  }
  const auto wide = [&](std::size_t position) { return to_compute_type(operands[position]); };
  if (op == ElementOp::Clip) {
    return mx::minimum(mx::maximum(wide(0), wide(1), device), wide(2), device);
  }
  if (op == ElementOp::ScaleShift) {
    return mx::add(mx::multiply(wide(0), operands[1], device), operands[2], device);
  }
  return operands.size() == 1 ? unary(op, wide(0), device) : binary(op, wide(0), wide(1), device);
}

mx::array cast(const mx::array& x, mx::Dtype dtype) {
  const mx::array wide = to_compute_type(x);
  if (dtype == mx::bool_) {
    return wide != number(0, wide);
  }
  if (!is_float(x) || mx::issubdtype(dtype, mx::floating)) {
    return mx::astype(wide, dtype);
  }
  // Straight to a narrower or unsigned type, some processors saturate where the IR wraps.
  const mx::array wrapped = mx::astype(mx::astype(wide, mx::int64), dtype);
  return dtype == mx::uint64 ? mx::where(wide < number(0, wide), wrapped, mx::astype(wide, dtype))
                             : wrapped;
}

}  // namespace envoi::mlx_device
