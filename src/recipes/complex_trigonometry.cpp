#include <numbers>

#include "recipes/complex.h"
#include "recipes/formula.h"
#include "recipes/real.h"

namespace envoi::recipes::complex {

using ir::select;
using real::copysign;
using recipes::cos;
using recipes::exp;
using recipes::log;
using recipes::log1p;
using recipes::select;
using recipes::sin;

namespace {

constexpr double kHalfPi = std::numbers::pi / 2;
/// From here on, exp(-x) is lost beside exp(x), even in float64.
constexpr double kOneSided = 20;

/// For an odd function that is real on the real axis, f(iz) / i is swap(f(swap(z))).
Complex swap(Complex z) {
  return {z.im, z.re};
}

/// Whether 1 is lost beside z. Up to there, z * z is still far from overflowing.
Value is_asymptotic(Complex z) {
  const double limit = z.re.dtype() == DType::Float64 ? 0x1p100 : 0x1p40;
  return (abs(z.re) > limit) | (abs(z.im) > limit);
}

/// sinh(x) for |x| < 1, from its series, which is closer than most libraries' sinh.
Value small_sinh(Value x) {
  const Value square = x * x;
  Value tail = full_like(x, 0);
  for (int power = x.dtype() == DType::Float64 ? 19 : 11; power > 1; power -= 2) {
    tail = (tail + 1) * square / full_like(x, power * (power - 1));
  }
  return x + x * tail;
}

/// cosh(x) * even and sinh(x) * odd, which are finite a little beyond where cosh(x) is.
struct Hyperbolic {
  Hyperbolic(Value x, Value even, Value odd)
      : with_cosh(product(ElementOp::Cosh, x, even, full_like(x, 0.5))),
        with_sinh(product(ElementOp::Sinh, x, odd, copysign(full_like(x, 0.5), x))) {}

  static Value product(ElementOp op, Value x, Value factor, Value half) {
    const Value direct = apply(op, {x});
    const Value root = exp(0.5 * abs(x));
    return select(is_infinite(direct), half * root * factor * root, direct * factor);
  }

  Value with_cosh;
  Value with_sinh;
};

/// Kahan's forms of asin and acos, from sqrt(1 - z) and sqrt(1 + z). No term of them cancels.
struct Roots {
  explicit Roots(Complex z) : minus(sqrt({1 - z.re, -z.im})), plus(sqrt({z.re + 1, z.im})) {}

  Complex minus;
  Complex plus;
};

Value imaginary_asin(Complex z, const Roots& roots) {
  const Value sine = roots.minus.re * roots.plus.im - roots.minus.im * roots.plus.re;
  const Value far = log(z).re + std::numbers::ln2;
  return copysign(select(is_asymptotic(z), far, apply(ElementOp::Asinh, {sine})), z.im);
}

}  // namespace

Complex sinh(Complex z) {
  const Hyperbolic parts(z.re, sin(z.im), cos(z.im));
  const Value keeps_real = ~is_finite(z.im) & (is(z.re, 0) | is_infinite(z.re));
  return {select(keeps_real, z.re, parts.with_sinh), select(is(z.im, 0), z.im, parts.with_cosh)};
}

Complex cosh(Complex z) {
  const Hyperbolic parts(z.re, cos(z.im), sin(z.im));
  const Value has_no_angle = ~is_finite(z.im);
  const Value zero = z.im * copysign(full_like(z.re, 1), z.re);
  return {select(has_no_angle & is_infinite(z.re), kInfinity, parts.with_cosh),
          select(is(z.im, 0), zero, select(has_no_angle & is(z.re, 0), z.re, parts.with_sinh))};
}

Complex tanh(Complex z) {
  // tanh(z) = (sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y). Away from the poles the real
  // part is written as a multiple of tanh(x), so that the error of sinh mostly cancels.
  const Value is_small = abs(z.re) < 1;
  const Value growth = select(is_small, small_sinh(z.re), apply(ElementOp::Sinh, {z.re}));
  const Value square = growth * growth;
  const Value sine = sin(z.im);
  const Value cosine = cos(z.im);
  const Value norm = square + cosine * cosine;
  const Value re = select(is_small, growth * recipes::sqrt(square + 1) / norm,
                          apply(ElementOp::Tanh, {z.re}) * ((square + 1) / norm));
  const Value im = sine * cosine / norm;

  const Value is_far = abs(z.re) > kOneSided;
  const Value decay = exp(-abs(z.re));
  const Value far_im =
      select(is_infinite(z.re), copysign(decay, z.im), 4 * (sine * cosine) * decay * decay);
  const Value far_re =
      select(is_infinite(z.re) | is_finite(z.im), copysign(full_like(re, 1), z.re), sine);
  return {select(is(z.re, 0), z.re, select(is_far, far_re, re)),
          select(is(z.im, 0), z.im, select(is_far, far_im, im))};
}

Complex sin(Complex z) {
  return swap(sinh(swap(z)));
}

Complex cos(Complex z) {
  return cosh({-z.im, z.re});
}

Complex tan(Complex z) {
  return swap(tanh(swap(z)));
}

Complex asin(Complex z) {
  const Roots roots(z);
  const Value cosine = roots.minus.re * roots.plus.re - roots.minus.im * roots.plus.im;
  const Value angle = atan2(z.re, select(is_asymptotic(z), abs(z.im), cosine));
  return {select(is(z.re, 0), z.re, angle), imaginary_asin(z, roots)};
}

Complex acos(Complex z) {
  const Roots roots(z);
  const Value angle =
      select(is_asymptotic(z), atan2(abs(z.im), z.re), 2 * atan2(roots.minus.re, roots.plus.re));
  return {select(is(z.re, 0), kHalfPi, angle), -imaginary_asin(z, roots)};
}

Complex asinh(Complex z) {
  return swap(asin(swap(z)));
}

Complex acosh(Complex z) {
  const Complex angle = acos(z);
  return {abs(angle.im), copysign(angle.re, z.im)};
}

Complex atanh(Complex z) {
  const Value x = abs(z.re);
  const Value y = abs(z.im);
  const Value gap = 1 - x;
  // Beside the pole at 1, y * y underflows long before the result is large.
  const Value at_pole = is(x, 1) & (y < 0x1p-30);
  const Value near_re = select(at_pole, 0.5 * (std::numbers::ln2 - log(y)),
                               0.25 * log1p(4 * x / (gap * gap + y * y)));
  const Value near_im = 0.5 * atan2(y + y, gap * (x + 1) - y * y);

  const Value is_far = is_asymptotic(z);
  const Value modulus = real::hypot(x, y);
  const Value far_re = select(is_infinite(modulus), 0, x / modulus / modulus);
  const Value far_im = select(is_nan(y) | is_nan(modulus), near_im, full_like(y, kHalfPi));
  return {copysign(select(is(x, 0), x, select(is_far, far_re, near_re)), z.re),
          copysign(select(is_far, far_im, near_im), z.im)};
}

Complex atan(Complex z) {
  return swap(atanh(swap(z)));
}

}  // namespace envoi::recipes::complex
