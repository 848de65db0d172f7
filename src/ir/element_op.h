#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "ir/dtype.h"

namespace envoi::ir {

/// Integers wrap on overflow. Floats follow IEEE 754 and C's <math.h>.
enum class ElementOp : std::uint8_t {
  // Primitives: every device has them, for the real dtypes that the table in element_op.cpp allows.
  Negate,
  Abs,
  Invert,  ///< Bitwise; logical for bool, as are BitAnd, BitOr and BitXor.
  Sqrt,
  Rsqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Log2,
  Log10,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Tanh,
  Asinh,
  Acosh,
  Atanh,
  Erf,
  Floor,
  Ceil,
  Trunc,
  Rint,  ///< Ties go to even.
  Sigmoid,
  Silu,
  Gelu,
  GeluTanh,
  Add,
  Subtract,
  Multiply,
  Divide,
  Pow,   ///< A recipe for integers.
  Fmod,  ///< Has the sign of the dividend. A recipe for integers.
  Atan2,
  Minimum,  ///< NaN wins, here and in Maximum and Clip.
  Maximum,
  BitAnd,
  BitOr,
  BitXor,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Select,  ///< (condition, if true, if false)
  Clip,    ///< (x, low, high) is minimum(maximum(x, low), high).
  /// (x, scale, shift) is x * scale + shift, where scale and shift have the compute type of x. It
  /// is batch norm, and how a scalar stays wide beside a half type. The scale may be folded into
  /// the weights that produced x.
  ScaleShift,

  // Primitives that are undefined for some operands. Only recipes emit them, after guarding the
  // operands, and a file cannot hold them.
  RawQuotient,    ///< Truncates. The divisor is never 0, nor -1 in a signed type.
  RawShiftLeft,   ///< The count is at least 0 and less than the width.
  RawShiftRight,  ///< Arithmetic in a signed type.

  // Recipes: no device sees them. An integer divided by 0 gives 0.
  FloorDivide,
  TruncDivide,
  Remainder,  ///< Has the sign of the divisor.
  ShiftLeft,  ///< A count that is negative, or the width or more, shifts every bit out.
  ShiftRight,
  Copysign,
  Signbit,
  Hypot,
  Nextafter,
  /// The nearest FP8 number, as a cast to PyTorch's float8_e4m3fn and back gives it. Ties go to
  /// even, what lies beyond 448 gives that, and NaN stays.
  RoundE4M3,
  // With these, and the operators above that the table allows for complex dtypes, a pass splits
  // complex values into their parts. Abs of a complex number is real.
  Real,
  Imag,
  Conj,
  Complex,  ///< (real part, imaginary part)

  // The two halves of RoundE4M3, with the uint8 code between them. Only a device that multiplies
  // FP8 sees them, and a file cannot hold them.
  ToE4M3,
  FromE4M3,  ///< Gives float32.
};

std::span<const std::string_view> names(ElementOp /*tag*/);

/// How the dtypes of the operands and the result relate.
enum class TypeRule : std::uint8_t {
  Same,
  Predicate,
  Select,
  ScaleShift,
  ToReal,
  ToComplex,
  ToCode,
  FromCode,
};

struct ElementOpInfo {
  enum Accepts : std::uint8_t { kBool = 1, kInteger = 2, kFloat = 4, kComplex = 8 };

  std::string_view name;
  int arity;
  std::uint8_t accepts;
  TypeRule rule = TypeRule::Same;
  /// A small change in an operand can change the result by a lot, so fusion must round half-type
  /// operands as unfused code would.
  bool jumps = false;
};

const ElementOpInfo& info(ElementOp op);
bool accepts(ElementOp op, DType dtype);

}  // namespace envoi::ir
