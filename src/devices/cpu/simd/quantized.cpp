// Products with quantized weights.

#include "devices/cpu/simd/group_sums.h"
#include "devices/cpu/simd/halves.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

// These two are for one vector of a group's columns.

HWY_INLINE Floats load_scales(const QuantizedFormat& format, const std::byte* group, int vector) {
  return load_widened(group + vector * kLanes * format.scale_bytes, format.scale_type);
}

HWY_INLINE Floats load_zeros(const QuantizedFormat& format, const std::byte* group, int vector) {
  if (!format.has_zeros) {
    return splat(format.bits == 4 ? 8 : 128);
  }
  const std::byte* bytes = group + kPanelWidth * format.scale_bytes + vector * kLanes;
  const hn::Rebind<std::uint8_t, FloatTag> narrow;
  const auto zeros = hn::LoadU(narrow, reinterpret_cast<const std::uint8_t*>(bytes));
  return hn::ConvertTo(kFloats, hn::PromoteTo(kCodes, zeros));
}

template <class Method>
void multiply_panel(const QuantizedFormat format, const std::byte* group, const PreparedRow row,
                    float* out) {
  const std::int64_t header_bytes = kPanelWidth * format.header_bytes();
  const std::int64_t group_bytes = kPanelWidth * format.group_bytes();
  std::fill_n(out, kPanelWidth, 0);
  for (std::int64_t number = 0; number < row.groups; ++number, group += group_bytes) {
    fetch_beyond(group);
    PanelSums sums;
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      sums[j] = hn::Mul(load_zeros(format, group, j), splat(-row.sums[number]));
    }
    Method::sum(group + header_bytes, row.values + number * format.group, format.group, sums);
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      float* totals = out + j * kLanes;
      store(hn::MulAdd(sums[j], load_scales(format, group, j), load(totals)), totals);
    }
  }
}

struct RowMethod {
  void (*prepare)(const float* in, std::int64_t count, float* out);
  decltype(&multiply_panel<ByFloats<4>>) multiply;
};

template <class Method>
constexpr RowMethod kRowMethod{Method::prepare, multiply_panel<Method>};

RowMethod row_method(const QuantizedFormat& format) {
#ifdef ENVOI_MULTIPLIES_BYTES
  if (format.bits == 4 && format.group % ByBytes::kDepth == 0) {
    return kRowMethod<ByBytes>;
  }
#endif
  return format.bits == 4 ? kRowMethod<ByFloats<4>> : kRowMethod<ByFloats<8>>;
}

template <int kBits>
void expand_words(Floats scales, Floats zeros, const std::byte* words, int vector,
                  std::int64_t depth, float* to) {
  const Codes mask = hn::Set(kCodes, (1 << kBits) - 1);
  for (const float* end = to + depth * kPanelWidth; to < end; words += kWordsBytes) {
    Codes codes = load_words(words, vector);
    ENVOI_UNROLL
    for (int k = 0; k < 32 / kBits; ++k) {
      const Floats code = hn::ConvertTo(kFloats, hn::And(codes, mask));
      store(hn::Mul(hn::Sub(code, zeros), scales), to);
      codes = hn::ShiftRight<kBits>(codes);
      to += kPanelWidth;
    }
  }
}

}  // namespace

void expand_panel(const QuantizedFormat& format, const std::byte* panel, std::int64_t first,
                  std::int64_t depth, float* to) {
  while (depth > 0) {
    const std::byte* group = panel + first / format.group * format.group_bytes() * kPanelWidth;
    const std::int64_t skipped = first % format.group;
    const std::int64_t count = std::min(format.group - skipped, depth);
    const std::byte* words =
        group + kPanelWidth * (format.header_bytes() + skipped * format.bits / 8);
    for (int j = 0; j < kPanelVectors; ++j) {
      const Floats scales = load_scales(format, group, j);
      const Floats zeros = load_zeros(format, group, j);
      format.bits == 4 ? expand_words<4>(scales, zeros, words, j, count, to + j * kLanes)
                       : expand_words<8>(scales, zeros, words, j, count, to + j * kLanes);
    }
    first += count;
    depth -= count;
    to += count * kPanelWidth;
  }
}

bool prepare_row(const QuantizedFormat& format, const float* in, const PreparedRow& row) {
  row_method(format).prepare(in, row.groups * format.group, row.values);
  const hn::CappedTag<float, kUnit> tag;
  const auto lanes = static_cast<std::int64_t>(hn::MaxLanes(tag));
  auto magnitude = hn::Zero(tag);
  for (std::int64_t number = 0; number < row.groups; ++number) {
    auto sum = hn::Zero(tag);
    for (std::int64_t k = number * format.group; k < (number + 1) * format.group; k += lanes) {
      const auto value = hn::LoadU(tag, in + k);
      sum = hn::Add(sum, value);
      magnitude = hn::Add(magnitude, hn::Abs(value));
    }
    row.sums[number] = hn::GetLane(hn::SumOfLanes(tag, sum));
  }
  const float total = hn::GetLane(hn::SumOfLanes(tag, magnitude));
  return total == 0 || (total > 0x1p-60F && total < 0x1p100F);
}

void multiply_row(const QuantizedFormat& format, const std::byte* panel, const PreparedRow& row,
                  float* out) {
  row_method(format).multiply(format, panel, row, out);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
