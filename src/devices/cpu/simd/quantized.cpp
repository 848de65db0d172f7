// Products with quantized weights. The other operand stays in float32.

#include "devices/cpu/simd/halves.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

constexpr hn::RebindToSigned<FloatTag> kCodes;
using Codes = hn::Vec<decltype(kCodes)>;

constexpr std::int64_t kWordsBytes = kPanelWidth * sizeof(std::int32_t);
/// A core keeps the memory bus busy only if it asks this far ahead.
constexpr std::int64_t kFetchDistance = 2048;

/// The scales and zeros of one vector of a group's columns.
struct GroupHeader {
  Floats scales;
  Floats zeros;

  HWY_INLINE GroupHeader(const QuantizedFormat& format, const std::byte* group, int vector)
      : scales(load_widened(group + vector * kLanes * format.scale_bytes, format.scale_type)),
        zeros(splat(format.bits == 4 ? 8 : 128)) {
    if (format.has_zeros) {
      const std::byte* bytes = group + kPanelWidth * format.scale_bytes + vector * kLanes;
      const hn::Rebind<std::uint8_t, FloatTag> narrow;
      const auto numbers = hn::LoadU(narrow, reinterpret_cast<const std::uint8_t*>(bytes));
      zeros = hn::ConvertTo(kFloats, hn::PromoteTo(kCodes, numbers));
    }
  }
};

HWY_INLINE Codes load_words(const std::byte* words, int vector) {
  return hn::LoadU(kCodes, reinterpret_cast<const std::int32_t*>(words) + vector * kLanes);
}

/// A code is not shifted down from its place in a half word. The row's value is scaled instead,
/// which leaves a mask, a conversion and a multiply-add for each vector of weights.
template <int kBits>
HWY_INLINE Floats code_in_place(Codes words, int place) {
  const Codes mask = hn::Set(kCodes, ((1 << kBits) - 1) << (kBits * place));
  return hn::ConvertTo(kFloats, hn::And(words, mask));
}

/// Sums that do not wait for each other, for each vector of a panel.
constexpr int kChains = 8 / kPanelVectors;
using Chains = Floats[kPanelVectors][kChains];

template <int kBits>
HWY_INLINE void add_words(Chains& sums, const std::byte* words, const float* values, int first) {
  constexpr int kPlaces = 16 / kBits;
  ENVOI_UNROLL
  for (std::int64_t line = 0; line < kWordsBytes; line += 64) {
    __builtin_prefetch(words + kFetchDistance + line);
  }
  Codes codes[kPanelVectors];
  ENVOI_UNROLL
  for (int j = 0; j < kPanelVectors; ++j) {
    codes[j] = load_words(words, j);
  }
  ENVOI_UNROLL
  for (int k = 0; k < 2 * kPlaces; ++k) {
    const Floats value = splat(values[first + k]);
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      codes[j] = k == kPlaces ? hn::ShiftRight<16>(codes[j]) : codes[j];
      add_product(sums[j][k % kChains], value, code_in_place<kBits>(codes[j], k % kPlaces));
    }
  }
}

template <int kBits>
void multiply_panel(const QuantizedFormat format, const std::byte* group, const PreparedRow row,
                    float* out) {
  constexpr int kInWord = 32 / kBits;
  const float* values = row.values;
  std::fill_n(out, kPanelWidth, 0);
  for (std::int64_t number = 0; number < row.groups; ++number) {
    __builtin_prefetch(group + kFetchDistance);
    const std::byte* words = group + kPanelWidth * format.header_bytes();
    Chains sums;
    ENVOI_UNROLL
    for (int i = 0; i < kPanelVectors * kChains; ++i) {
      sums[i / kChains][i % kChains] = splat(0);
    }
    for (const float* end = values + format.group; values < end;
         values += QuantizedFormat::kDepthUnit) {
      ENVOI_UNROLL
      for (int first = 0; first < QuantizedFormat::kDepthUnit; first += kInWord) {
        add_words<kBits>(sums, words, values, first);
        words += kWordsBytes;
      }
    }
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      const GroupHeader header(format, group, j);
      Floats sum = hn::NegMulAdd(header.zeros, splat(row.sums[number]), sums[j][0]);
      ENVOI_UNROLL
      for (int i = 1; i < kChains; ++i) {
        sum = hn::Add(sum, sums[j][i]);
      }
      store(hn::MulAdd(sum, header.scales, load(out + j * kLanes)), out + j * kLanes);
    }
    group = words;
  }
}

template <int kBits>
void expand_words(const GroupHeader& header, const std::byte* words, int vector, std::int64_t depth,
                  float* to) {
  const Codes mask = hn::Set(kCodes, (1 << kBits) - 1);
  for (const float* end = to + depth * kPanelWidth; to < end; words += kWordsBytes) {
    Codes codes = load_words(words, vector);
    ENVOI_UNROLL
    for (int k = 0; k < 32 / kBits; ++k) {
      const Floats code = hn::ConvertTo(kFloats, hn::And(codes, mask));
      store(hn::Mul(hn::Sub(code, header.zeros), header.scales), to);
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
      const GroupHeader header(format, group, j);
      format.bits == 4 ? expand_words<4>(header, words, j, count, to + j * kLanes)
                       : expand_words<8>(header, words, j, count, to + j * kLanes);
    }
    first += count;
    depth -= count;
    to += count * kPanelWidth;
  }
}

bool prepare_row(const QuantizedFormat& format, const float* in, const PreparedRow& row) {
  constexpr std::int64_t kUnit = QuantizedFormat::kDepthUnit;
  constexpr float kFactors[2][kUnit] = {
      {1, 0x1p-4F, 0x1p-8F, 0x1p-12F, 1, 0x1p-4F, 0x1p-8F, 0x1p-12F},
      {1, 0x1p-8F, 1, 0x1p-8F, 1, 0x1p-8F, 1, 0x1p-8F}};
  const float* factors = kFactors[format.bits / 8];
  const hn::CappedTag<float, kUnit> tag;
  const auto lanes = static_cast<std::int64_t>(hn::MaxLanes(tag));
  auto magnitude = hn::Zero(tag);
  for (std::int64_t number = 0; number < row.groups; ++number) {
    auto sum = hn::Zero(tag);
    for (std::int64_t k = number * format.group; k < (number + 1) * format.group; k += lanes) {
      const auto value = hn::LoadU(tag, in + k);
      hn::StoreU(hn::Mul(value, hn::LoadU(tag, factors + k % kUnit)), tag, row.values + k);
      sum = hn::Add(sum, value);
      magnitude = hn::Add(magnitude, hn::Abs(value));
    }
    row.sums[number] = hn::GetLane(hn::SumOfLanes(tag, sum));
  }
  const float total = hn::GetLane(hn::SumOfLanes(tag, magnitude));
  return total == 0 || (total > 0x1p-80F && total < 0x1p100F);
}

void multiply_row(const QuantizedFormat& format, const std::byte* panel, const PreparedRow& row,
                  float* out) {
  format.bits == 4 ? multiply_panel<4>(format, panel, row, out)
                   : multiply_panel<8>(format, panel, row, out);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
