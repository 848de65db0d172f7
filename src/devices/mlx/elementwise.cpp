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

/// x * sigmoid(gate).
mx::array gated(const mx::array& x, const mx::array& gate) {
  return x / (number(1, x) + mx::exp(-gate));
}

mx::array gelu(const mx::array& x) {
  const mx::array erf = mx::erf(x * number(std::numbers::sqrt2 / 2, x));
  return x * number(0.5, x) * (number(1, x) + erf);
}

mx::array gelu_tanh(const mx::array& x) {
  return gated(x, x * (number(kGeluSlope, x) + number(kGeluSlope * kGeluCubic, x) * x * x));
}

/// The functions of one float that have no exact result.
mx::array transcendental(ElementOp op, const mx::array& x) {
  switch (op) {
    case ElementOp::Sigmoid:
      return gated(number(1, x), x);
    case ElementOp::Silu:
      return gated(x, x);
    case ElementOp::Gelu:
      return gelu(x);
    case ElementOp::GeluTanh:
      return gelu_tanh(x);
    default:
      return library_function(op, x, mx::default_device());
  }
}

mx::array unary(ElementOp op, const mx::array& x) {
  switch (op) {
    case ElementOp::Negate:
      return mx::negative(x);
    case ElementOp::Abs:
      return mx::abs(x);
    case ElementOp::Invert:
      return x.dtype() == mx::bool_ ? mx::logical_not(x) : mx::bitwise_invert(x);
    case ElementOp::Sqrt:
      return mx::sqrt(x);
    case ElementOp::Floor:
      return mx::floor(x);
    case ElementOp::Ceil:
      return mx::ceil(x);
    case ElementOp::Trunc:
      return mx::where(x < number(0, x), mx::ceil(x), mx::floor(x));
    case ElementOp::Rint:
      return mx::round(x);
    default:
      return transcendental(op, to_accurate_type(x));
  }
}

mx::array binary(ElementOp op, const mx::array& a, const mx::array& b) {
  switch (op) {
    case ElementOp::Add:
      return a + b;
    case ElementOp::Subtract:
      return a - b;
    case ElementOp::Multiply:
      return a * b;
    case ElementOp::Divide:
      return a / b;
    case ElementOp::Pow:
      return mx::power(a, b);
    // MLX's remainder takes the sign of the divisor, and is exact only where the signs agree.
    case ElementOp::Fmod:
      return copy_sign(mx::remainder(mx::abs(a), mx::abs(b)), a);
    case ElementOp::Atan2:
      return angle(a, b);
    case ElementOp::Minimum:
      return mx::minimum(a, b);
    case ElementOp::Maximum:
      return mx::maximum(a, b);
    case ElementOp::BitAnd:
      return a & b;
    case ElementOp::BitOr:
      return a | b;
    case ElementOp::BitXor:
      return a ^ b;
    case ElementOp::Equal:
      return a == b;
    case ElementOp::NotEqual:
      return a != b;
    case ElementOp::Less:
      return a < b;
    case ElementOp::LessEqual:
      return a <= b;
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

mx::array elementwise(ElementOp op, const Arrays& operands) {
  if (op == ElementOp::Select) {
    return mx::where(operands[0], operands[1], operands[2]);
  }
  const auto wide = [&](std::size_t position) { return to_compute_type(operands[position]); };
  if (op == ElementOp::Clip) {
    return mx::minimum(mx::maximum(wide(0), wide(1)), wide(2));
  }
  if (op == ElementOp::ScaleShift) {
    return wide(0) * operands[1] + operands[2];
  }
  return operands.size() == 1 ? unary(op, wide(0)) : binary(op, wide(0), wide(1));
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
