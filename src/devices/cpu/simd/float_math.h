#pragma once

#include <cstddef>

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
/// The functions that networks spend time in, computed in float32. The coefficients are minimax
/// fits.
namespace envoi::cpu::ENVOI_ISA {

inline constexpr hn::RebindToSigned<FloatTag> kIntegers;
inline constexpr float kLog2E = 1.44269504F;
/// Adding it rounds to an integer, which is then in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

/// The constant coefficient comes first.
template <class V, class T, std::size_t kCount>
HWY_INLINE V polynomial(V x, const T (&coefficients)[kCount]) {
  const hn::DFromV<V> tag;
  V sum = hn::Set(tag, coefficients[kCount - 1]);
  ENVOI_UNROLL
  for (std::size_t i = kCount - 1; i > 0; --i) {
    sum = hn::MulAdd(sum, x, hn::Set(tag, coefficients[i - 1]));
  }
  return sum;
}

/// 2 to the low 9 bits of `biased`, less 127.
HWY_INLINE Floats from_exponent(Floats biased) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, biased)));
}

/// 2^x for x <= 0. What would be subnormal is 0.
HWY_INLINE Floats exp2_of_negative(Floats x) {
  x = at_least(x, splat(-127));
  const Floats rounded = hn::Add(x, splat(kRounder + 127));
  const Floats fraction = hn::Sub(x, hn::Sub(rounded, splat(kRounder + 127)));
  constexpr float kFit[] = {
      1, 0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151392F, 0.00132647716F};
  return hn::Mul(polynomial(fraction, kFit), from_exponent(rounded));
}

HWY_INLINE Floats exp(Floats x) {
  x = at_most(at_least(x, splat(-104)), splat(89));
  const Floats k = hn::Sub(hn::MulAdd(x, splat(kLog2E), splat(kRounder)), splat(kRounder));
  // The first part of ln 2 has so few bits that its product is exact.
  const Floats near = hn::NegMulAdd(k, splat(0.693359375F), x);
  const Floats r = hn::NegMulAdd(k, splat(-2.12194440e-4F), near);
  constexpr float kFit[] = {0.49999994F, 0.166665211F, 0.041668389F, 0.00836873706F,
                            0.00138146256F};
  const Floats power = hn::Add(hn::MulAdd(hn::Mul(r, r), polynomial(r, kFit), r), splat(1));
  // 2^k in two halves, since it may be out of range while the result is not.
  const Floats first = hn::MulAdd(k, splat(0.5F), splat(kRounder + 127));
  const Floats second = hn::Add(hn::Sub(k, first), splat(2 * (kRounder + 127)));
  return hn::Mul(hn::Mul(power, from_exponent(first)), from_exponent(second));
}

/// factor / (1 + exp(-x))
HWY_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  const Floats small = exp(hn::Neg(hn::Abs(x)));
  const Floats top = hn::IfThenElse(hn::Lt(x, splat(0)), hn::Mul(factor, small), factor);
  return hn::Div(top, hn::Add(small, splat(1)));
}

HWY_INLINE Floats sigmoid(Floats x) {
  return times_sigmoid(splat(1), x);
}

HWY_INLINE Floats silu(Floats x) {
  return times_sigmoid(x, x);
}

HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kTwiceScale = 1.59576912F;
  const Floats slope =
      hn::MulAdd(hn::Mul(x, x), splat(kTwiceScale * 0.044715F), splat(kTwiceScale));
  return times_sigmoid(x, hn::Mul(x, slope));
}

/// The error is within an ULP of x, like that of the usual formula with erf.
HWY_INLINE Floats gelu(Floats x) {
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
  const Floats tail = exp2_of_negative(polynomial(hn::Abs(x), kFit));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)));
}

HWY_INLINE Floats erf(Floats x) {
  constexpr float kNear[] = {0.128379166F,   -0.37612626F,     0.112836003F,   -0.0268544443F,
                             0.00518953567F, -0.000802084222F, 7.88912294e-05F};
  // The logarithm of erfc(1 + t).
  constexpr float kFar[] = {-1.84960556F,   -2.6389668F,     -0.84311831F,   -0.0415006876F,
                            0.00989089254F, -0.00182616385F, 0.000185574143F};
  const Floats magnitude = hn::Abs(x);
  const Floats near = hn::MulAdd(x, polynomial(hn::Mul(x, x), kNear), x);
  const Floats t = hn::Sub(at_most(magnitude, splat(4)), splat(1));
  const Floats far = hn::Sub(splat(1), exp(polynomial(t, kFar)));
  return hn::IfThenElse(hn::Gt(magnitude, splat(1)), hn::CopySign(far, x), near);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
