#pragma once

#include <cstddef>

#include "devices/cpu/simd/bundle.h"

HWY_BEFORE_NAMESPACE();
/// The functions that networks spend time in, in float32. The coefficients are minimax fits.
namespace envoi::cpu::ENVOI_ISA {

inline constexpr float kLog2E = 1.44269504F;
/// Adding it rounds to an integer, which is then in the low bits.
inline constexpr float kRounder = 0x1.8p23F;
/// The same, and it adds the bias of an exponent.
inline constexpr float kBiasedRounder = kRounder + 127;

/// The constant coefficient comes first.
template <class B, std::size_t kCount>
HWY_INLINE B polynomial(B x, const float (&coefficients)[kCount]) {
  B sum = coefficients[kCount - 1];
  ENVOI_UNROLL
  for (std::size_t i = kCount - 1; i > 0; --i) {
    sum = sum.times_plus(x, coefficients[i - 1]);
  }
  return sum;
}

/// 2^x for x <= 0. What would be subnormal is 0.
template <class B>
HWY_INLINE B exp2_of_negative(B x) {
  constexpr float kFit[] = {
      1, 0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151392F, 0.00132647716F};
  x = x.no_less_than(-127);
  const B rounded = x + kBiasedRounder;
  return polynomial(x - (rounded - kBiasedRounder), kFit) * rounded.as_exponent();
}

template <class B>
HWY_INLINE B exp(B x) {
  constexpr float kFit[] = {0.49999994F, 0.166665211F, 0.041668389F, 0.00836873706F,
                            0.00138146256F};
  x = x.no_less_than(-104).no_more_than(89);
  const B k = x.times_plus(kLog2E, kRounder) - kRounder;
  // The first part of ln 2 has so few bits that its product is exact.
  const B r = k.times_plus(2.12194440e-4F, k.times_plus(-0.693359375F, x));
  const B power = polynomial(r, kFit).times_plus(r * r, r) + 1;
  // 2^k in two halves, since it may be out of range while the result is not.
  const B first = k.times_plus(0.5F, kBiasedRounder);
  const B second = k - first + 2 * kBiasedRounder;
  return power * first.as_exponent() * second.as_exponent();
}

/// factor / (1 + exp(-x))
template <class B>
HWY_INLINE B times_sigmoid(B factor, B x) {
  const B small = exp(-x.abs());
  return x.if_below(0, factor * small, factor) / (small + 1);
}

template <class B>
HWY_INLINE B silu(B x) {
  return times_sigmoid(x, x);
}

template <class B>
HWY_INLINE B gelu_tanh(B x) {
  constexpr float kTwiceScale = 1.59576912F;
  return times_sigmoid(x, x * (x * x).times_plus(kTwiceScale * 0.044715F, kTwiceScale));
}

/// The error is within about an ULP of x, like that of the usual formula with erf.
template <class B>
HWY_INLINE B gelu(B x) {
  // The base 2 logarithm of the normal distribution's tail.
  constexpr float kFit[] = {-1,
                            -1.15110624F,
                            -0.459195524F,
                            -0.0525468029F,
                            0.00715499418F,
                            -0.00022177049F,
                            -0.000144696867F,
                            2.92535715e-05F,
                            -1.8689426e-06F};
  const B tail = exp2_of_negative(polynomial(x.abs(), kFit));
  return x * x.if_below(0, tail, B(1) - tail);
}

template <class B>
HWY_INLINE B erf(B x) {
  constexpr float kNear[] = {0.128379166F,   -0.37612626F,     0.112836003F,   -0.0268544443F,
                             0.00518953567F, -0.000802084222F, 7.88912294e-05F};
  // The logarithm of erfc(1 + t).
  constexpr float kFar[] = {-1.84960556F,   -2.6389668F,     -0.84311831F,   -0.0415006876F,
                            0.00989089254F, -0.00182616385F, 0.000185574143F};
  const B far = B(1) - exp(polynomial(x.abs().no_more_than(4) - 1, kFar));
  return x.abs().if_below(1, polynomial(x * x, kNear).times_plus(x, x), far.with_sign_of(x));
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
