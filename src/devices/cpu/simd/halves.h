#pragma once

#include <bit>

#include "devices/cpu/scalar.h"
#include "devices/cpu/simd/simd.h"

// Elsewhere Highway emulates the conversions, but truncates, and loses infinities and NaN.
#define ENVOI_CONVERTS_FLOAT16 ((HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64)

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {

using Half = std::uint16_t;

struct FromFloat16 {
  float operator()(Half x) const {
    const std::uint32_t shifted = (x & 0x7fffU) << 13U;
    const bool finite = (x & 0x7c00U) != 0x7c00U;
    const float magnitude = finite ? std::bit_cast<float>(shifted) * 0x1p112F
                                   : std::bit_cast<float>(shifted | 0x7f800000U);
    return (x & 0x8000U) != 0 ? -magnitude : magnitude;
  }
};

/// A vector of float32 or of a half type, at any address.
HWY_INLINE Floats load_widened(const std::byte* from, DType dtype) {
  float floats[kLanes];
  if (dtype == DType::Float32) {
    std::memcpy(floats, from, sizeof(floats));
    return load(floats);
  }
#if ENVOI_CONVERTS_FLOAT16
  const hn::Rebind<hwy::float16_t, FloatTag> float16s;
  const hn::Rebind<hwy::bfloat16_t, FloatTag> bfloat16s;
  if (dtype == DType::Float16) {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    return hn::PromoteTo(kFloats, hn::LoadU(float16s, halves));
  }
  const auto* halves = reinterpret_cast<const hwy::bfloat16_t*>(from);
  return hn::PromoteTo(kFloats, hn::LoadU(bfloat16s, halves));
#else
  Half halves[kLanes];
  std::memcpy(halves, from, sizeof(halves));
  for (std::int64_t i = 0; i < kLanes; ++i) {
    floats[i] = dtype == DType::Float16 ? FromFloat16{}(halves[i]) : FromBFloat16{}(halves[i]);
  }
  return load(floats);
#endif
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
