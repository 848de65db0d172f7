#pragma once

#include <limits>
#include <numbers>

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
/// Functions of float32 values, computed in double to about 30 bits. Nothing overflows or cancels
/// there, so textbook formulas and short polynomials give nearly correct rounding.
namespace envoi::cpu::ENVOI_ISA::wide {

using Tag = hn::ScalableTag<double>;
using Doubles = hn::Vec<Tag>;
inline constexpr Tag kDoubles;
inline constexpr hn::RebindToUnsigned<Tag> kBits;
inline constexpr double kRounder = 0x1.8p52;
inline constexpr double kInfinite = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
using std::numbers::ln2;
using std::numbers::log10e;
using std::numbers::log2e;
using std::numbers::pi;

HWY_INLINE Doubles all(double value) {
  return hn::Set(kDoubles, value);
}

/// The constant coefficient comes first.
template <std::size_t kCount>
HWY_INLINE Doubles polynomial(Doubles x, const double (&coefficients)[kCount]) {
  // Even and odd powers are two chains of half the length.
  const Doubles square = hn::Mul(x, x);
  Doubles sums[2] = {all(coefficients[kCount - 1]), all(coefficients[kCount - 2])};
  ENVOI_UNROLL
  for (std::size_t i = 2; i < kCount; ++i) {
    sums[i % 2] = hn::MulAdd(sums[i % 2], square, all(coefficients[kCount - 1 - i]));
  }
  return hn::MulAdd(sums[kCount % 2], x, sums[1 - kCount % 2]);
}

/// exp(x) is power * (1 + rest).
struct Exponential {
  Doubles power;
  Doubles rest;
};

HWY_INLINE Exponential split_exp(Doubles x) {
  x = at_most(at_least(x, all(-200)), all(200));
  const Doubles rounded = hn::MulAdd(x, all(log2e), all(kRounder + 1023));
  const Doubles r = hn::NegMulAdd(hn::Sub(rounded, all(kRounder + 1023)), all(ln2), x);
  constexpr double kSeries[] = {1,         1.0 / 2,   1.0 / 6,    1.0 / 24,
                                1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320};
  return {hn::BitCast(kDoubles, hn::ShiftLeft<52>(hn::BitCast(kBits, rounded))),
          hn::Mul(r, polynomial(r, kSeries))};
}

HWY_INLINE Doubles exp(Doubles x) {
  const Exponential parts = split_exp(x);
  return hn::MulAdd(parts.power, parts.rest, parts.power);
}

HWY_INLINE Doubles expm1(Doubles x) {
  const Exponential parts = split_exp(x);
  return hn::CopySign(hn::MulAdd(parts.power, parts.rest, hn::Sub(parts.power, all(1))), x);
}

HWY_INLINE Doubles sigmoid(Doubles x) {
  return hn::Div(all(1), hn::Add(exp(hn::Neg(x)), all(1)));
}

/// The exponent that the field of a double stands for.
HWY_INLINE Doubles unbiased(hn::Vec<hn::RebindToUnsigned<Tag>> field) {
  return hn::Sub(hn::Or(hn::BitCast(kDoubles, field), all(0x1p52)), all(0x1p52 + 1023));
}

/// For a finite x above 0.
HWY_INLINE Doubles ordinary_log(Doubles x) {
  // x = m * 2^e, with m between sqrt(1/2) and sqrt(2).
  const auto scaled = hn::BitCast(kBits, hn::Mul(x, all(std::numbers::sqrt2)));
  const auto biased = hn::ShiftRight<52>(scaled);
  const auto shift = hn::Sub(hn::ShiftLeft<52>(biased), hn::BitCast(kBits, all(1)));
  const Doubles f = hn::Sub(hn::BitCast(kDoubles, hn::Sub(hn::BitCast(kBits, x), shift)), all(1));
  // A fit of log(1 + f) / f. Unlike the shorter series, it leaves the divider to the caller.
  constexpr double kFit[] = {0.9999999999859, -0.5000000002882,  0.3333333433848, -0.2499999419736,
                             0.1999988075459, -0.1666693665647,  0.1429099583279, -0.1249764885305,
                             0.1100507141305, -0.09921063343973, 0.1003180238876, -0.09908108048751,
                             0.05372976823196};
  return hn::MulAdd(unbiased(biased), all(ln2), hn::Mul(f, polynomial(f, kFit)));
}

HWY_INLINE bool are_ordinary(Doubles x) {
  return hn::AllTrue(kDoubles, hn::And(hn::Gt(x, all(0)), hn::Lt(x, all(kInfinite))));
}

HWY_INLINE Doubles any_log(Doubles x) {
  Doubles result = hn::IfThenElse(hn::Lt(x, all(kInfinite)), ordinary_log(x), x);
  result = hn::IfThenElse(hn::Eq(x, all(0)), all(-kInfinite), result);
  return hn::IfThenElse(hn::Lt(x, all(0)), all(kNaN), result);
}

HWY_INLINE Doubles log(Doubles x) {
  return HWY_LIKELY(are_ordinary(x)) ? ordinary_log(x) : any_log(x);
}

HWY_INLINE Doubles log2(Doubles x) {
  return hn::Mul(log(x), all(log2e));
}

HWY_INLINE Doubles log10(Doubles x) {
  return hn::Mul(log(x), all(log10e));
}

HWY_INLINE Doubles log1p(Doubles x) {
  const Doubles near = hn::Mul(x, hn::NegMulAdd(x, all(0.5), all(1)));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), all(1e-5)), near, log(hn::Add(x, all(1))));
}

HWY_INLINE Doubles sinh(Doubles x) {
  const Doubles e = expm1(hn::Abs(x));
  return hn::CopySign(hn::Mul(hn::Add(e, hn::Div(e, hn::Add(e, all(1)))), all(0.5)), x);
}

HWY_INLINE Doubles cosh(Doubles x) {
  const Doubles e = exp(x);
  return hn::MulAdd(e, all(0.5), hn::Div(all(0.5), e));
}

HWY_INLINE Doubles tanh(Doubles x) {
  const Doubles e = expm1(hn::Add(x, x));
  return hn::Div(e, hn::Add(e, all(2)));
}

HWY_INLINE Doubles asinh(Doubles x) {
  const Doubles far = log(hn::Add(hn::Abs(x), hn::Sqrt(hn::MulAdd(x, x, all(1)))));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), all(1e-5)), x, hn::CopySign(far, x));
}

HWY_INLINE Doubles acosh(Doubles x) {
  const Doubles result = log(hn::Add(x, hn::Sqrt(hn::MulAdd(x, x, all(-1)))));
  return hn::IfThenElse(hn::Lt(x, all(1)), all(kNaN), result);
}

/// With (1 + x) / (1 - x) = m * 2^e, it is e * ln(2) / 2 + atanh((m - 1) / (m + 1)).
HWY_INLINE Doubles atanh(Doubles x) {
  const Doubles above = hn::Add(all(1), x);
  const Doubles below = hn::Sub(all(1), x);
  // The difference of two numbers' bits is close to the logarithm of their ratio.
  const auto ratio = hn::Sub(hn::BitCast(kBits, above), hn::BitCast(kBits, below));
  const auto biased = hn::ShiftRight<52>(hn::Add(ratio, hn::BitCast(kBits, all(1.5))));
  const Doubles power = hn::BitCast(kDoubles, hn::ShiftLeft<52>(biased));
  const Doubles s = hn::Div(hn::NegMulAdd(below, power, above), hn::MulAdd(below, power, above));
  constexpr double kSeries[] = {1, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11};
  const Doubles rest = hn::Mul(s, polynomial(hn::Mul(s, s), kSeries));
  const Doubles far = hn::MulAdd(unbiased(biased), all(ln2 / 2), rest);
  const Doubles result = hn::IfThenElse(hn::Lt(hn::Abs(x), all(1e-5)), x, far);
  const Doubles edge =
      hn::IfThenElse(hn::Eq(hn::Abs(x), all(1)), hn::Mul(x, all(kInfinite)), all(kNaN));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), all(1)), result, edge);
}

/// asin |x| up to a half. Where |x| is more, acos |x| / 2, which needs the same fit.
HWY_INLINE Doubles small_angle(Doubles x, hn::Mask<Tag> is_far) {
  constexpr double kFit[] = {1.00000000025,   0.166666572139,  0.07500591502,  0.0445052420099,
                             0.0318841430133, 0.0141988278259, 0.0378063617092};
  const Doubles square =
      hn::IfThenElse(is_far, hn::NegMulAdd(hn::Abs(x), all(0.5), all(0.5)), hn::Mul(x, x));
  return hn::Mul(hn::IfThenElse(is_far, hn::Sqrt(square), hn::Abs(x)), polynomial(square, kFit));
}

HWY_INLINE Doubles asin(Doubles x) {
  const auto is_far = hn::Gt(hn::Abs(x), all(0.5));
  const Doubles angle = small_angle(x, is_far);
  return hn::CopySign(hn::IfThenElse(is_far, hn::NegMulAdd(angle, all(2), all(pi / 2)), angle), x);
}

HWY_INLINE Doubles acos(Doubles x) {
  const auto is_far = hn::Gt(hn::Abs(x), all(0.5));
  const Doubles angle = hn::CopySign(small_angle(x, is_far), x);
  const Doubles far = hn::MulAdd(angle, all(2), hn::IfThenElseZero(hn::Lt(x, all(0)), all(pi)));
  return hn::IfThenElse(is_far, far, hn::Sub(all(pi / 2), angle));
}

// The functions from here on give NaN for the rare operands that they leave to the C library.

/// sin(x + pi / 2) if kShifted, else sin(x).
template <bool kShifted>
HWY_INLINE Doubles sine(Doubles x) {
  const Doubles turns = hn::MulAdd(x, all(1 / pi), all(kShifted ? 0.5 : 0));
  const Doubles rounded = hn::Add(turns, all(kRounder));
  const Doubles k = hn::Sub(hn::Sub(rounded, all(kRounder)), all(kShifted ? 0.5 : 0));
  // The first part of pi has 33 bits, so its product is exact.
  const Doubles near = hn::NegMulAdd(k, all(0x1.921fb544p+1), x);
  const Doubles r = hn::NegMulAdd(k, all(0x1.0b4611a626331p-33), near);
  constexpr double kSeries[] = {
      1, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880, -1.0 / 39916800, 1.0 / 6227020800};
  const Doubles sign = hn::BitCast(kDoubles, hn::ShiftLeft<63>(hn::BitCast(kBits, rounded)));
  const Doubles result = hn::Xor(hn::Mul(r, polynomial(hn::Mul(r, r), kSeries)), sign);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), all(0x1p20)), result, all(kNaN));
}

HWY_INLINE Doubles sin(Doubles x) {
  return sine<false>(x);
}

HWY_INLINE Doubles cos(Doubles x) {
  return sine<true>(x);
}

HWY_INLINE Doubles tan(Doubles x) {
  return hn::Div(sin(x), cos(x));
}

HWY_INLINE Doubles atan2(Doubles y, Doubles x) {
  const auto steep = hn::Gt(hn::Abs(y), hn::Abs(x));
  const Doubles small = hn::Abs(hn::IfThenElse(steep, x, y));
  const Doubles large = hn::Abs(hn::IfThenElse(steep, y, x));
  // Beyond an eighth of pi, the angle is measured from the diagonal.
  const auto diagonal = hn::Gt(small, hn::Mul(large, all(std::numbers::sqrt2 - 1)));
  const Doubles t = hn::Div(hn::IfThenElse(diagonal, hn::Sub(small, large), small),
                            hn::IfThenElse(diagonal, hn::Add(small, large), large));
  constexpr double kSeries[] = {1,         -1.0 / 3, 1.0 / 5,   -1.0 / 7, 1.0 / 9,
                                -1.0 / 11, 1.0 / 13, -1.0 / 15, 1.0 / 17, -1.0 / 19};
  Doubles angle =
      hn::MulAdd(t, polynomial(hn::Mul(t, t), kSeries), hn::IfThenElseZero(diagonal, all(pi / 4)));
  angle = hn::IfThenElse(steep, hn::Sub(all(pi / 2), angle), angle);
  angle = hn::IfThenElse(hn::Lt(x, all(0)), hn::Sub(all(pi), angle), angle);
  return hn::CopySign(angle, y);
}

HWY_INLINE Doubles atan(Doubles x) {
  return atan2(x, all(1));
}

HWY_INLINE Doubles pow(Doubles x, Doubles y) {
  if (HWY_LIKELY(are_ordinary(x))) {
    return exp(hn::Mul(y, ordinary_log(x)));
  }
  const Doubles magnitude = exp(hn::Mul(y, any_log(hn::Abs(x))));
  const Doubles rounded = hn::Add(y, all(kRounder));
  const auto whole =
      hn::And(hn::Eq(hn::Sub(rounded, all(kRounder)), y), hn::Lt(hn::Abs(y), all(0x1p50)));
  const Doubles odd = hn::BitCast(kDoubles, hn::ShiftLeft<63>(hn::BitCast(kBits, rounded)));
  const auto positive = hn::Gt(hn::CopySign(all(1), x), all(0));
  return hn::IfThenElse(positive, magnitude,
                        hn::IfThenElse(whole, hn::Xor(magnitude, odd), all(kNaN)));
}

/// Exact for a quotient of up to 24 bits, which the division cannot round to the next integer. For
/// a larger one it gives NaN.
HWY_INLINE Doubles fmod(Doubles x, Doubles y) {
  const Doubles quotient = hn::Trunc(hn::Div(x, y));
  const Doubles rest = hn::CopySign(hn::NegMulAdd(quotient, y, x), x);
  return hn::IfThenElse(hn::Lt(hn::Abs(quotient), all(0x1p24)), rest, all(kNaN));
}

}  // namespace envoi::cpu::ENVOI_ISA::wide
HWY_AFTER_NAMESPACE();
