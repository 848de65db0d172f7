#include "recipes/complex.h"

#include <numbers>

#include "recipes/formula.h"
#include "recipes/real.h"

namespace envoi::recipes::complex {

using ir::select;
using real::copysign;
using real::hypot;
using recipes::exp;
using recipes::log;
using recipes::log1p;
using recipes::select;
using recipes::sqrt;

namespace {

/// The layout of float32 or float64.
struct Format {
  int fraction_bits;
  int bias;
  /// Above this, a sum of two numbers or their hypot may overflow.
  double near_overflow;
  /// Below this, the hypot of two numbers may be subnormal.
  double near_underflow;
  /// Up to here, exp does not overflow.
  double max_exponent;
};

Format format_of(Value x) {
  return x.dtype() == DType::Float64 ? Format{52, 1023, 0x1p1021, 0x1p-1000, 709}
                                     : Format{23, 127, 0x1p125, 0x1p-110, 88};
}

Value larger_part(Complex z) {
  return larger(abs(z.re), abs(z.im));
}

Value is_zero(Complex z) {
  return is(z.re, 0) & is(z.im, 0);
}

Complex real_number(Value like, double number) {
  return {full_like(like, number), full_like(like, 0)};
}

Complex scale(Complex z, Value factor) {
  return {z.re * factor, z.im * factor};
}

/// The binary exponent of the larger part, kept where 2^e and 2^-e are both normal.
Value exponent_of(Complex z) {
  const Format format = format_of(z.re);
  const Value bits = bitcast(larger_part(z), ir::signed_type(z.re.dtype()));
  const Value field =
      apply(ElementOp::RawShiftRight, {bits, full_like(bits, format.fraction_bits)});
  return apply(ElementOp::Clip, {field - format.bias, full_like(bits, 1 - format.bias),
                                 full_like(bits, format.bias - 1)});
}

Complex times_power_of_two(Complex z, Value exponent) {
  const Format format = format_of(z.re);
  const Value shift = full_like(exponent, format.fraction_bits);
  const Value bits = apply(ElementOp::RawShiftLeft, {exponent + format.bias, shift});
  return scale(z, bitcast(bits, z.re.dtype()));
}

Complex plain_product(Complex z, Complex w) {
  return {z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re};
}

/// Each infinite part as 1 and each other part as 0, with their signs.
Complex direction_of_infinity(Complex z) {
  const auto unit = [](Value x) { return copysign(cast(is_infinite(x), x.dtype()), x); };
  return {unit(z.re), unit(z.im)};
}

Value log_modulus(Complex z) {
  const Format format = format_of(z.re);
  const Value high = larger_part(z);
  const Value low = smaller(abs(z.re), abs(z.im));
  const Value is_huge = high > format.near_overflow;
  const Value is_tiny = high < format.near_underflow;
  const auto by_size = [&](double if_huge, double if_tiny, double otherwise) {
    return select(is_huge, if_huge, select(is_tiny, if_tiny, full_like(high, otherwise)));
  };
  const Complex scaled = scale(z, by_size(0.25, 0x1p60, 1));
  const Value modulus = hypot(scaled.re, scaled.im);
  const Value far = log(modulus) + by_size(2 * std::numbers::ln2, -60 * std::numbers::ln2, 0);
  // Near the unit circle, the rounding of the modulus would be most of the result.
  const Value near = 0.5 * log1p((high - 1) * (high + 1) + low * low);
  return select((modulus > 0.7) & (modulus < 3), near, far);
}

}  // namespace

Complex select(Value condition, Complex if_true, Complex if_false) {
  return {select(condition, if_true.re, if_false.re), select(condition, if_true.im, if_false.im)};
}

Complex add(Complex z, Complex w) {
  return {z.re + w.re, z.im + w.im};
}

Complex subtract(Complex z, Complex w) {
  return {z.re - w.re, z.im - w.im};
}

Complex negate(Complex z) {
  return {-z.re, -z.im};
}

Complex conj(Complex z) {
  return {z.re, -z.im};
}

Complex multiply(Complex z, Complex w) {
  // One of the four products can overflow, by less than a factor of 2, when both sums are finite.
  const Complex plain = plain_product(z, w);
  const Complex half = plain_product(scale(z, full_like(z.re, 0.5)), w);
  return {select(is_finite(plain.re), plain.re, half.re + half.re),
          select(is_finite(plain.im), plain.im, half.im + half.im)};
}

Complex divide(Complex z, Complex w) {
  const Value is_unbounded = is_infinite(w.re) | is_infinite(w.im);
  const Complex bounded = select(is_unbounded, direction_of_infinity(w), w);
  const Value above = exponent_of(z);
  const Value below = exponent_of(bounded);
  const Complex divisor = times_power_of_two(bounded, -below);
  const Complex numerator = plain_product(times_power_of_two(z, -above), conj(divisor));
  const Value norm = divisor.re * divisor.re + divisor.im * divisor.im;
  const Complex ratio{numerator.re / norm, numerator.im / norm};

  // The exponent may be twice what one factor can hold.
  const Value exponent = above - below;
  const Value half = apply(ElementOp::RawShiftRight, {exponent, full_like(exponent, 1)});
  const Complex quotient = times_power_of_two(times_power_of_two(ratio, half), exponent - half);
  const Complex by_zero{z.re / abs(w.re), z.im / abs(w.im)};
  return select(is_zero(w), by_zero,
                select(is_unbounded, scale(ratio, full_like(norm, 0)), quotient));
}

Complex pow(Complex z, Complex w) {
  const Complex general = exp(multiply(w, log(z)));
  const Complex of_zero = select(is_zero(z) & (w.re > 0), real_number(z.re, 0), general);
  return select(is_zero(w), real_number(z.re, 1), of_zero);
}

Complex sqrt(Complex z) {
  const Format format = format_of(z.re);
  const Value is_huge = larger_part(z) > format.near_overflow;
  const Value is_tiny = larger_part(z) < format.near_underflow;
  const auto by_size = [&](double if_huge, double if_tiny) {
    return select(is_huge, if_huge, select(is_tiny, if_tiny, full_like(z.re, 1)));
  };
  const Complex scaled = scale(z, by_size(0.25, 0x1p60));
  // The larger part of the root comes from a sum, and the other from dividing by it.
  const Value major =
      sqrt(0.5 * (abs(scaled.re) + hypot(scaled.re, scaled.im))) * by_size(2, 0x1p-30);
  const Value minor = select(is_zero(z), 0, abs(z.im) / (major + major));
  const Value is_left = z.re < 0;
  const Value is_unbounded = is_infinite(z.im);
  return {select(is_unbounded, kInfinity, select(is_left, minor, major)),
          copysign(select(is_unbounded, kInfinity, select(is_left, major, minor)), z.im)};
}

Complex rsqrt(Complex z) {
  return divide(real_number(z.re, 1), sqrt(z));
}

Complex exp(Complex z) {
  // Where exp(x) alone would overflow, it is applied as two square roots.
  const Value is_large = z.re > format_of(z.re).max_exponent;
  const Value first = exp(select(is_large, 0.5 * z.re, z.re));
  const Value second = select(is_large, first, full_like(first, 1));
  const Complex turn{recipes::cos(z.im), recipes::sin(z.im)};
  const Complex general = scale(scale(turn, first), second);

  const Value has_no_angle = is_infinite(z.re) & ~is_finite(z.im);
  const Complex limit{first, select(z.re < 0, 0, general.im)};
  const Complex result = select(has_no_angle, limit, general);
  return {result.re, select(is(z.im, 0), z.im, result.im)};
}

Complex expm1(Complex z) {
  const Complex power = exp(z);
  const Value half_sine = recipes::sin(0.5 * z.im);
  const Value near =
      apply(ElementOp::Expm1, {z.re}) * recipes::cos(z.im) - 2 * (half_sine * half_sine);
  // Adding 0 turns -0 into 0.
  return {select(abs(z.re) < 1, near + 0, power.re - 1), power.im};
}

Complex log(Complex z) {
  return {log_modulus(z), atan2(z.im, z.re)};
}

Complex log1p(Complex z) {
  const Complex shifted = log({z.re + 1, z.im});
  const Value near = 0.5 * log1p(z.re * (z.re + 2) + z.im * z.im);
  return {select((z.re > -0.5) & (larger_part(z) < 2), near, shifted.re), shifted.im};
}

Complex log2(Complex z) {
  return scale(log(z), full_like(z.re, std::numbers::log2e));
}

Complex log10(Complex z) {
  return scale(log(z), full_like(z.re, std::numbers::log10e));
}

}  // namespace envoi::recipes::complex
