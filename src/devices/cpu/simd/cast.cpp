#include <bit>
#include <cmath>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"
#include "devices/cpu/simd/bfloat16.h"
#include "devices/cpu/simd/loops.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

#if ENVOI_CONVERTS_FLOAT16

constexpr hn::Rebind<hwy::float16_t, FloatTag> kHalves;

void from_float16(void* out, const Operand* operands, std::int64_t count) {
  const Operand in = operands[0];
  for (std::int64_t i = 0; i < count; i += kBlock) {
    for (std::int64_t j = 0; j < kBlock; j += kLanes) {
      const auto halves = hn::LoadU(kHalves, block<hwy::float16_t>(in, i) + j);
      store(hn::PromoteTo(kFloats, halves), static_cast<float*>(out) + i + j);
    }
  }
}

void to_float16(void* out, const Operand* operands, std::int64_t count) {
  const Operand in = operands[0];
  for (std::int64_t i = 0; i < count; i += kBlock) {
    for (std::int64_t j = 0; j < kBlock; j += kLanes) {
      const auto halves = hn::DemoteTo(kHalves, load(block<float>(in, i) + j));
      hn::StoreU(halves, kHalves, static_cast<hwy::float16_t*>(out) + i + j);
    }
  }
}

template <class Tag>
HWY_INLINE void round_to_float16(Tag tag, float* values) {
  const hn::Rebind<hwy::float16_t, Tag> halves;
  hn::StoreU(hn::PromoteTo(tag, hn::DemoteTo(halves, hn::LoadU(tag, values))), tag, values);
}

HWY_INLINE void round_to_float16(float* values, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    round_to_float16(kFloats, values + i);
  }
  for (; i < count; ++i) {
    round_to_float16(hn::CappedTag<float, 1>(), values + i);
  }
}

#else

struct ToFloat16 {
  Half operator()(float x) const {
    const std::uint32_t sign = (std::bit_cast<std::uint32_t>(x) >> 16U) & 0x8000U;
    const float magnitude = std::abs(x);
    const auto bits = std::bit_cast<std::uint32_t>(magnitude);
    if (is_nan(x)) {
      return sign | 0x7e00U | ((bits >> 13U) & 0x3ffU);
    }
    if (magnitude < 0x1p-14F) {
      // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
      return sign | (std::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7ffU);
    }
    const std::uint32_t rounded = (bits + 0xfffU + ((bits >> 13U) & 1U)) >> 13U;
    return sign | std::min(rounded - (112U << 10U), 0x7c00U);
  }
};

constexpr Map from_float16 = &Loop<FromFloat16, Half>::run;
constexpr Map to_float16 = &Loop<ToFloat16, float>::run;

HWY_INLINE void round_to_float16(float* values, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = FromFloat16{}(ToFloat16{}(values[i]));
  }
}

#endif

HWY_INLINE void round_to_bfloat16(float* values, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = std::bit_cast<float>(ToBFloat16::in_upper_half(values[i]) & 0xffff0000U);
  }
}

#if ENVOI_HAS_AVX512_BF16
/// The instruction would turn a subnormal number into zero, which a cast must not.
void to_bfloat16_exactly(void* out, const Operand* operands, std::int64_t count) {
  static_assert(kBlock == 2 * kLanes);
  const Operand in = operands[0];
  for (std::int64_t i = 0; i < count; i += kBlock) {
    const float* from = block<float>(in, i);
    Half* to = static_cast<Half*>(out) + i;
    const Floats first = load(from);
    const Floats second = load(from + kLanes);
    if (HWY_UNLIKELY(has_subnormal(first, second))) {
      std::transform(from, from + kBlock, to, ToBFloat16{});
    } else {
      store_narrow(first, second, to);
    }
  }
}
#endif

template <class To>
struct CastTo {
  template <class From>
  To operator()(From x) const {
    if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                  !std::is_same_v<To, bool>) {
      if (std::abs(x) < From{0x1p63}) {
        return static_cast<To>(static_cast<std::int64_t>(x));
      }
      const bool fits = x > 0 && x < From{0x1p64};
      return static_cast<To>(fits ? static_cast<std::uint64_t>(x) : std::uint64_t{1} << 63U);
    } else {
      return static_cast<To>(x);  // NOLINT(bugprone-signed-char-misuse)
    }
  }
};

template <class From>
Map find_cast_from(DType to) {
  switch (to) {
    case DType::Bool:
      return loop<From>(CastTo<bool>{});
    case DType::Float32:
      return loop<From>(CastTo<float>{});
    case DType::Float64:
      return loop<From>(CastTo<double>{});
    default:
      return visit_integer(
          to, [](auto zero) { return loop<From>(CastTo<std::make_unsigned_t<decltype(zero)>>{}); });
  }
}

}  // namespace

void round(DType dtype, const Destination& out, std::int64_t rows, std::int64_t columns) {
  if (out.stride == columns) {
    columns *= std::exchange(rows, 1);
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    float* values = out.data + row * out.stride;
    dtype == DType::Float16 ? round_to_float16(values, columns)
                            : round_to_bfloat16(values, columns);
  }
}

Map find_cast(DType from, DType to) {
  if (from == DType::Float16) {
    return from_float16;
  }
  if (to == DType::Float16) {
    return to_float16;
  }
  if (from == DType::BFloat16) {
    return loop<Half>(FromBFloat16{});
  }
  if (to == DType::BFloat16) {
    return loop<float>(ToBFloat16{});
  }
  return visit_dtype(from, [to](auto zero) { return find_cast_from<decltype(zero)>(to); });
}

#if ENVOI_HAS_AVX512_BF16
Map find_cast_with_bfloat16(DType from, DType to) {
  return to == DType::BFloat16 ? to_bfloat16_exactly : find_cast(from, to);
}
#endif

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
