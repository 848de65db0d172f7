// Products with quantized weights.

#include "devices/cpu/simd/group_sums.h"
#include "devices/cpu/simd/halves.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

constexpr hn::CappedTag<float, kUnit> kUnits;
constexpr std::int64_t kUnitLanes = hn::MaxLanes(kUnits);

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

/// One group of a panel, which every row multiplies while it is in the L1 cache.
struct Group {
  PanelSums scales;
  PanelSums zeros;
  const std::byte* words;
  std::int64_t size;
  /// The group's part of the PreparedRows.
  const float* values;
  std::int64_t rows;
};

/// Takes tiles of kRows rows from `row` on, and then a smaller one.
template <class Method, int kRows>
HWY_INLINE void multiply_group(const Group& group, std::int64_t row, float* out) {
  for (; row + kRows <= group.rows; row += kRows) {
    const float* row_sums = group.values + group.rows * group.size + row;
    float* tile = out + row * kPanelWidth;
    const auto add = [&](int i, int j, Floats sum) HWY_ATTR {
      float* totals = tile + i * kPanelWidth + j * kLanes;
      sum = hn::NegMulAdd(group.zeros[j], splat(row_sums[i]), sum);
      store(hn::MulAdd(sum, group.scales[j], load(totals)), totals);
    };
    Method::template sum<kRows>(group.words, group.values + row * kUnit, group.rows * kUnit,
                                group.size, add);
  }
  if constexpr (kRows > 1) {
    if (row < group.rows) {
      multiply_group<Method, kRows - 1>(group, row, out);
    }
  }
}

template <class Method>
void prepare_groups(std::int64_t size, const float* in, const PreparedRows rows, std::int64_t row) {
  for (std::int64_t number = 0; number < rows.groups; ++number, in += size) {
    float* out = rows.values + number * rows.rows * (size + 1);
    Method::prepare(in, size, out + row * kUnit, rows.rows * kUnit);
    auto sum = hn::Zero(kUnits);
    for (std::int64_t k = 0; k < size; k += kUnitLanes) {
      sum = hn::Add(sum, hn::LoadU(kUnits, in + k));
    }
    out[rows.rows * size + row] = hn::GetLane(hn::SumOfLanes(kUnits, sum));
  }
}

template <class Method, bool kIsOneRow>
void multiply_panel(const QuantizedFormat format, const std::byte* stored, const PreparedRows rows,
                    float* out) {
  const std::int64_t header_bytes = kPanelWidth * format.header_bytes();
  const std::int64_t group_bytes = kPanelWidth * format.group_bytes();
  const std::int64_t count = kIsOneRow ? 1 : rows.rows;
  std::fill_n(out, count * kPanelWidth, 0);
  for (std::int64_t number = 0; number < rows.groups; ++number, stored += group_bytes) {
    fetch_beyond(stored);
    Group group{.scales = {},
                .zeros = {},
                .words = stored + header_bytes,
                .size = format.group,
                .values = rows.values + number * count * (format.group + 1),
                .rows = count};
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      group.scales[j] = load_scales(format, stored, j);
      group.zeros[j] = load_zeros(format, stored, j);
    }
    multiply_group<Method, kIsOneRow ? 1 : Method::kTileRows>(group, 0, out);
  }
}

struct RowMethod {
  decltype(&prepare_groups<ByFloats<4>>) prepare;
  decltype(&multiply_panel<ByFloats<4>, true>) multiply;
};

template <class Method>
RowMethod method_for(std::int64_t rows) {
  return {prepare_groups<Method>,
          rows == 1 ? multiply_panel<Method, true> : multiply_panel<Method, false>};
}

RowMethod row_method(const QuantizedFormat& format, std::int64_t rows) {
#ifdef ENVOI_MULTIPLIES_BYTES
  if (format.bits == 4 && format.group % ByBytes<false>::kDepth == 0) {
#if HWY_TARGET != HWY_AVX2
    if (__builtin_cpu_supports("avx512vnni")) {
      return method_for<ByBytes<true>>(rows);
    }
#endif
    // Several rows share the conversion to floats, which is then the quicker way.
    if (rows == 1) {
      return {prepare_groups<ByBytes<false>>, multiply_panel<ByBytes<false>, true>};
    }
  }
#endif
  return format.bits == 4 ? method_for<ByFloats<4>>(rows) : method_for<ByFloats<8>>(rows);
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

bool can_stream_row(const float* in, std::int64_t count) {
  auto magnitude = hn::Zero(kUnits);
  for (std::int64_t k = 0; k < count; k += kUnitLanes) {
    magnitude = hn::Add(magnitude, hn::Abs(hn::LoadU(kUnits, in + k)));
  }
  const float total = hn::GetLane(hn::SumOfLanes(kUnits, magnitude));
  return total == 0 || (total > 0x1p-60F && total < 0x1p100F);
}

void prepare_row(const QuantizedFormat& format, const float* in, const PreparedRows& rows,
                 std::int64_t row) {
  row_method(format, rows.rows).prepare(format.group, in, rows, row);
}

void multiply_rows(const QuantizedFormat& format, const std::byte* panel, const PreparedRows& rows,
                   float* out) {
  row_method(format, rows.rows).multiply(format, panel, rows, out);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
