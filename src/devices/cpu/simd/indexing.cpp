// The loops of gathers and scatters that vectors can do.

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"
#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

template <class Target, class Value, class Combine>
void combine_row(void* target, const void* values, std::int64_t count) {
  auto* HWY_RESTRICT out = static_cast<Target*>(target);
  const auto* HWY_RESTRICT in = static_cast<const Value*>(values);
  for (std::int64_t i = 0; i < count; ++i) {
    out[i] = Combine{}(out[i], in[i]);
  }
}

template <class Combine>
CombineRow combine_row_of(DType dtype) {
  if (ir::is_half(dtype)) {
    return dtype == DType::BFloat16 ? combine_row<std::uint16_t, float, InBFloat16<Combine>>
                                    : nullptr;
  }
  return visit_dtype(dtype,
                     []<class T>(T /*zero*/) -> CombineRow { return combine_row<T, T, Combine>; });
}

}  // namespace

CombineRow find_combine_row(ir::Combine combine, DType dtype) {
  switch (combine) {
    case ir::Combine::Add:
      return combine_row_of<Plus>(dtype);
    case ir::Combine::Minimum:
      return combine_row_of<Smaller>(dtype);
    case ir::Combine::Maximum:
      return combine_row_of<Larger>(dtype);
    default:
      return nullptr;
  }
}

void count_from(std::int64_t* out, std::int64_t start, std::int64_t step, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i, start += step) {
    out[i] = start;
  }
}

void add_lookups(std::int64_t* HWY_RESTRICT addresses, const std::int64_t* HWY_RESTRICT indices,
                 std::int64_t factor, std::int64_t max, std::int64_t count) {
  const auto clamped = [=](std::int64_t i) HWY_ATTR {
    return std::min(std::max<std::int64_t>(indices[i], 0), max);
  };
  if (std::max(max, factor) > std::numeric_limits<std::int32_t>::max() || factor < 0) {
    for (std::int64_t i = 0; i < count; ++i) {
      addresses[i] += factor * clamped(i);
    }
    return;
  }
  // AVX2 and NEON multiply only 32 bits by 32.
  const std::uint64_t narrow_factor = static_cast<std::uint32_t>(factor);
  for (std::int64_t i = 0; i < count; ++i) {
    addresses[i] +=
        static_cast<std::int64_t>(narrow_factor * static_cast<std::uint32_t>(clamped(i)));
  }
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
