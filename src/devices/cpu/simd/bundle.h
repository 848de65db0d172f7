#pragma once

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {

/// Keeps the steps of a bundle interleaved. GCC would gather those of each vector together.
HWY_INLINE Floats in_order(Floats value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  asm volatile("" : "+v"(value.raw));
#endif
  return value;
}

/// A few vectors that go through a formula side by side. A polynomial is one long chain of
/// dependent steps, and a processor looks too short a way ahead to overlap those of consecutive
/// vectors.
template <int kCount>
struct Bundle {
  static constexpr std::int64_t kSize = kCount * kLanes;

  Floats parts[kCount];

  /// GCC would not compile a defaulted constructor for this instruction set.
  HWY_INLINE Bundle() {}
  HWY_INLINE Bundle(float value) {  // NOLINT(*-explicit-*): formulas mix bundles and constants.
    ENVOI_UNROLL
    for (Floats& part : parts) {
      part = hn::Set(kFloats, value);
    }
  }

#define ENVOI_FOR_EACH_PART(expression) \
  Bundle result;                        \
  ENVOI_UNROLL                          \
  for (int i = 0; i < kCount; ++i) {    \
    result.parts[i] = expression;       \
  }                                     \
  return result

  static HWY_INLINE Bundle load(const float* from) {
    ENVOI_FOR_EACH_PART(hn::LoadU(kFloats, from + i * kLanes));
  }
  HWY_INLINE void store(float* to) const {
    ENVOI_UNROLL
    for (int i = 0; i < kCount; ++i) {
      hn::StoreU(parts[i], kFloats, to + i * kLanes);
    }
  }

  HWY_INLINE Bundle operator-() const { ENVOI_FOR_EACH_PART(hn::Neg(parts[i])); }
  HWY_INLINE Bundle operator+(Bundle b) const {
    ENVOI_FOR_EACH_PART(hn::Add(parts[i], b.parts[i]));
  }
  HWY_INLINE Bundle operator-(Bundle b) const {
    ENVOI_FOR_EACH_PART(hn::Sub(parts[i], b.parts[i]));
  }
  HWY_INLINE Bundle operator*(Bundle b) const {
    ENVOI_FOR_EACH_PART(hn::Mul(parts[i], b.parts[i]));
  }
  HWY_INLINE Bundle operator/(Bundle b) const {
    ENVOI_FOR_EACH_PART(hn::Div(parts[i], b.parts[i]));
  }

  /// this * factor + addend
  [[nodiscard]] HWY_INLINE Bundle times_plus(Bundle factor, Bundle addend) const {
    ENVOI_FOR_EACH_PART(in_order(hn::MulAdd(parts[i], factor.parts[i], addend.parts[i])));
  }
  [[nodiscard]] HWY_INLINE Bundle abs() const { ENVOI_FOR_EACH_PART(hn::Abs(parts[i])); }
  [[nodiscard]] HWY_INLINE Bundle with_sign_of(Bundle other) const {
    ENVOI_FOR_EACH_PART(hn::CopySign(parts[i], other.parts[i]));
  }
  [[nodiscard]] HWY_INLINE Bundle no_less_than(Bundle low) const {
    ENVOI_FOR_EACH_PART(at_least(parts[i], low.parts[i]));
  }
  [[nodiscard]] HWY_INLINE Bundle no_more_than(Bundle high) const {
    ENVOI_FOR_EACH_PART(at_most(parts[i], high.parts[i]));
  }
  /// this < bound ? below : otherwise
  [[nodiscard]] HWY_INLINE Bundle if_below(Bundle bound, Bundle below, Bundle otherwise) const {
    ENVOI_FOR_EACH_PART(
        hn::IfThenElse(hn::Lt(parts[i], bound.parts[i]), below.parts[i], otherwise.parts[i]));
  }
  /// The float whose exponent field is in the low bits of this one.
  [[nodiscard]] HWY_INLINE Bundle as_exponent() const {
    const hn::RebindToSigned<FloatTag> integers;
    ENVOI_FOR_EACH_PART(hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(integers, parts[i]))));
  }

#undef ENVOI_FOR_EACH_PART
};

/// The widest that divides a block.
using WideBundle = Bundle<std::min<int>(4, kBlock / kLanes)>;
/// AVX-512 has only two vectors in a block, and registers for many more.
using LongBundle = std::conditional_t<kLanes == 16, Bundle<8>, WideBundle>;

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
