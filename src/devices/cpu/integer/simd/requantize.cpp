// From int32 sums and from floats to the codes that the next layer reads.

#include "devices/cpu/integer/simd/dot.h"
#include "devices/cpu/simd/bundle.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

/// The words are between 0 and 255.
HWY_INLINE void store_codes(Words codes, std::uint8_t* to) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, codes.raw));
#else
  hn::StoreU(hn::DemoteTo(kCodes, codes), kCodes, to);
#endif
}

/// Adding it rounds a small number to an integer, which is then in the low bits.
constexpr float kIntegerMaker = 0x1.8p23F;
constexpr std::int32_t kIntegerMakerBits = 0x4b400000;

/// The stages, for the columns of so many vectors.
template <int kVectors>
class Requantizer {
 public:
  static constexpr std::int64_t kWidth = kVectors * kLanes;

  HWY_INLINE explicit Requantizer(const Requantization& stages)
      : stages_(stages),
        clamps_(stages.low != -kInfinity || stages.high != kInfinity),
        scale_(Row::load(stages.scale)),
        bias_(Row::load(stages.bias)) {}

  /// Reads and writes whole vectors.
  HWY_INLINE void run(const std::int32_t* sums, const void* addend, void* out) const {
    Row row;
    ENVOI_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Floats sum = hn::ConvertTo(kFloats, hn::LoadU(kWords, sums + i * kLanes));
      row.parts[i] = hn::MulAdd(sum, scale_.parts[i], bias_.parts[i]);
    }
    if (stages_.early.inverse != nullptr) {
      row = (rounded(row, stages_.early) - kIntegerMaker) * stages_.early_scale;
    }
    if (stages_.addend != nullptr) {
      row = row + residual(addend);
    }
    if (clamps_) {
      row = row.no_less_than(stages_.low).no_more_than(stages_.high);
    }
    if (stages_.last.inverse == nullptr) {
      row.store(static_cast<float*>(out));
      return;
    }
    row = rounded(row, stages_.last);
    const Words offset = hn::Set(kWords, stages_.zero - kIntegerMakerBits);
    ENVOI_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      store_codes(hn::Add(hn::BitCast(kWords, row.parts[i]), offset),
                  static_cast<std::uint8_t*>(out) + i * kLanes);
    }
  }

 private:
  using Row = Bundle<kVectors>;

  /// With kIntegerMaker added.
  static HWY_INLINE Row rounded(Row row, const Rounding& rounding) {
    row = row * Row::load(rounding.inverse);
    ENVOI_UNROLL
    for (Floats& part : row.parts) {
      part = hn::Min(hn::Max(part, splat(rounding.low)), splat(rounding.high));
    }
    return row + kIntegerMaker;
  }

  HWY_INLINE Row residual(const void* addend) const {
    if (stages_.addend_scale == nullptr) {
      return Row::load(static_cast<const float*>(addend));
    }
    Row row;
    ENVOI_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Words codes = load_codes(static_cast<const std::uint8_t*>(addend) + i * kLanes);
      row.parts[i] = hn::ConvertTo(kFloats, codes);
    }
    return (row - stages_.addend_zero) * Row::load(stages_.addend_scale);
  }

  /// A copy, which the stores of codes cannot be taken to change.
  Requantization stages_;
  bool clamps_;
  Row scale_;
  Row bias_;
};

template <int kVectors>
void requantize_rows(const Requantization& stages, const std::int32_t* sums, std::int64_t rows,
                     std::int64_t columns) {
  constexpr std::int64_t kWidth = kVectors * kLanes;
  if constexpr (kVectors > 1) {
    if (columns <= kWidth - kLanes) {
      requantize_rows<kVectors - 1>(stages, sums, rows, columns);
      return;
    }
  }
  const Requantizer<kVectors> requantizer(stages);
  const std::int64_t addend_bytes = stages.addend_scale != nullptr ? 1 : sizeof(float);
  const std::int64_t out_bytes = stages.last.inverse != nullptr ? 1 : sizeof(float);
  const std::int64_t addend_pitch = stages.addend_stride * addend_bytes;
  const std::int64_t out_pitch = stages.out_stride * out_bytes;
  const auto* addend = static_cast<const std::byte*>(stages.addend);
  auto* out = static_cast<std::byte*>(stages.out);
  if (columns == kWidth) {
    for (std::int64_t row = 0; row < rows; ++row) {
      requantizer.run(sums + row * kWidth, addend + row * addend_pitch, out + row * out_pitch);
    }
    return;
  }
  float whole_addend[kWidth] = {};
  float whole_out[kWidth];
  for (std::int64_t row = 0; row < rows; ++row) {
    if (addend != nullptr) {
      std::memcpy(whole_addend, addend + row * addend_pitch, columns * addend_bytes);
    }
    requantizer.run(sums + row * kWidth, whole_addend, whole_out);
    std::memcpy(out + row * out_pitch, whole_out, columns * out_bytes);
  }
}

}  // namespace

void requantize(const Requantization& stages, const std::int32_t* sums, std::int64_t rows,
                std::int64_t columns) {
  requantize_rows<kDotVectors>(stages, sums, rows, columns);
}

void quantize(void* out, const Operand* operands, std::int64_t count) {
  const Operand x = operands[0];
  const Operand inverse = operands[1];
  const Operand zero = operands[2];
  for (std::int64_t i = 0; i < count; i += kBlock) {
    ENVOI_UNROLL
    for (std::int64_t j = 0; j < kBlock; j += kLanes) {
      const Floats steps =
          hn::Mul(load(block<float>(x, i) + j), load(block<float>(inverse, i) + j));
      const Floats code = hn::Add(hn::Round(steps), load(block<float>(zero, i) + j));
      const Floats clipped = hn::Min(hn::Max(code, splat(0)), splat(UINT8_MAX));
      store_codes(hn::ConvertTo(kWords, clipped), static_cast<std::uint8_t*>(out) + i + j);
    }
  }
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
