#pragma once

#include "devices/cpu/simd/simd.h"

// The ways to multiply one row by the codes of one group of a panel. Each has `prepare`, which puts
// some of the row into its own form, of the same size, and `sum`.

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {

inline constexpr hn::RebindToSigned<FloatTag> kCodes;
using Codes = hn::Vec<decltype(kCodes)>;
using PanelSums = Floats[kPanelVectors];

inline constexpr std::int64_t kWordsBytes = kPanelWidth * sizeof(std::int32_t);
inline constexpr std::int64_t kUnit = QuantizedFormat::kDepthUnit;

HWY_INLINE Codes load_words(const std::byte* words, int vector) {
  return hn::LoadU(kCodes, reinterpret_cast<const std::int32_t*>(words) + vector * kLanes);
}

/// A core keeps the memory bus busy only if it asks far ahead.
HWY_INLINE void fetch_beyond(const std::byte* words) {
  constexpr std::int64_t kDistance = 2048;
  ENVOI_UNROLL
  for (std::int64_t line = 0; line < kWordsBytes; line += 64) {
    __builtin_prefetch(words + kDistance + line);
  }
}

/// A code is not shifted down from its place in a half word. The row's value is scaled instead,
/// which leaves a mask, a conversion and a multiply-add for each vector of weights.
template <int kBits>
struct ByFloats {
  static constexpr int kPlaces = 16 / kBits;
  /// Sums that do not wait for each other, for each vector of a panel.
  static constexpr int kChains = 8 / kPanelVectors;

  static void prepare(const float* in, std::int64_t count, float* out) {
    for (std::int64_t first = 0; first < count; first += kUnit) {
      ENVOI_UNROLL
      for (int k = 0; k < kUnit; ++k) {
        out[first + k] = in[first + k] / static_cast<float>(1 << (k % kPlaces * kBits));
      }
    }
  }

  static HWY_INLINE void sum(const std::byte* words, const float* values, std::int64_t count,
                             PanelSums& sums) {
    PanelSums chains[kChains];
    ENVOI_UNROLL
    for (int i = 0; i < kChains * kPanelVectors; ++i) {
      chains[i / kPanelVectors][i % kPanelVectors] = splat(0);
    }
    for (const float* end = values + count; values < end; values += 2 * kPlaces) {
      add_words(words, values, chains);
      words += kWordsBytes;
    }
    ENVOI_UNROLL
    for (int i = 0; i < kChains * kPanelVectors; ++i) {
      const int j = i % kPanelVectors;
      sums[j] = hn::Add(sums[j], chains[i / kPanelVectors][j]);
    }
  }

  static HWY_INLINE void add_words(const std::byte* words, const float* values, PanelSums* chains) {
    fetch_beyond(words);
    Codes codes[kPanelVectors];
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      codes[j] = load_words(words, j);
    }
    ENVOI_UNROLL
    for (int k = 0; k < 2 * kPlaces; ++k) {
      const Floats value = splat(values[k]);
      const Codes mask = hn::Set(kCodes, ((1 << kBits) - 1) << (k % kPlaces * kBits));
      ENVOI_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        codes[j] = k == kPlaces ? hn::ShiftRight<16>(codes[j]) : codes[j];
        add_product(chains[k % kChains][j], value, hn::ConvertTo(kFloats, hn::And(codes[j], mask)));
      }
    }
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
#define ENVOI_MULTIPLIES_BYTES

/// For 4-bit codes, which floats cannot take as fast as memory gives them. A block of the row is
/// rounded to 24-bit integers, so that its largest value keeps all but one of its bits, and each of
/// their three signed bytes is multiplied by the codes. Highway 1.0 has no such operation.
struct ByBytes {
  /// The sums of a block fit in 16 bits.
  static constexpr std::int64_t kDepth = 32;
  static constexpr int kDigits = 3;

  /// Each 8 values become 8 words. For the even values, and then for the odd ones, a word holds
  /// their low bytes, one their middle and one their high bytes, and one the block's unit.
  static void prepare(const float* in, std::int64_t count, float* out) {
    constexpr float kLargest = 0x7f0000;
    const __m256i halfway = _mm256_set1_epi32(0x808080);
    const __m256i evens_first = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    const __m256i by_digit = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    for (std::int64_t block = 0; block < count; block += kDepth) {
      Floats peaks = splat(0x1p-100F);
      for (std::int64_t k = block; k < block + kDepth; k += kLanes) {
        peaks = hn::Max(peaks, hn::Abs(load(in + k)));
      }
      const float unit = hn::GetLane(hn::MaxOfLanes(kFloats, peaks)) / kLargest;
      for (std::int64_t k = block; k < block + kDepth; k += kUnit) {
        const __m256 units = _mm256_set1_ps(unit);
        __m256i digits = _mm256_cvtps_epi32(_mm256_div_ps(_mm256_loadu_ps(in + k), units));
        digits = _mm256_xor_si256(_mm256_add_epi32(digits, halfway), halfway);
        digits = _mm256_shuffle_epi8(_mm256_permutevar8x32_epi32(digits, evens_first), by_digit);
        _mm256_storeu_ps(out + k, _mm256_blend_ps(_mm256_castsi256_ps(digits), units, 0x88));
      }
    }
  }

  static HWY_INLINE void sum(const std::byte* words, const float* values, std::int64_t count,
                             PanelSums& sums) {
    for (const float* end = values + count; values < end; values += kDepth) {
      Codes digits[kPanelVectors][kDigits];
      ENVOI_UNROLL
      for (int half = 0; half < 2 * kDepth / kUnit; ++half) {
        add_halves(words + half / 2 * kWordsBytes, half, values + 4 * half, digits);
      }
      ENVOI_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        const Codes low = hn::Add(add_pairs(digits[j][0], 1), add_pairs(digits[j][1], 256));
        const Floats high = hn::ConvertTo(kFloats, add_pairs(digits[j][2], 1));
        const Floats total = hn::MulAdd(high, splat(65536), hn::ConvertTo(kFloats, low));
        sums[j] = hn::MulAdd(total, splat(values[kDigits]), sums[j]);
      }
      words += kDepth / kUnit * kWordsBytes;
    }
  }

  /// An even `half` takes the low codes of each byte, and an odd one the high codes.
  static HWY_INLINE void add_halves(const std::byte* words, int half, const float* values,
                                    Codes (&digits)[kPanelVectors][kDigits]) {
    if (half % 2 == 0) {
      fetch_beyond(words);
    }
    Codes codes[kPanelVectors];
    ENVOI_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      codes[j] = half % 2 == 0 ? load_words(words, j) : hn::ShiftRight<4>(load_words(words, j));
      codes[j] = hn::And(codes[j], hn::Set(kCodes, 0x0f0f0f0f));
    }
    ENVOI_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) {
      const Codes bytes = hn::BitCast(kCodes, splat(values[digit]));
      ENVOI_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        const Codes products = multiply_bytes(codes[j], bytes);
        digits[j][digit] = half == 0 ? products : add_shorts(digits[j][digit], products);
        // Left to itself, GCC does all the multiplications first and spills them.
        asm volatile("" : "+v"(digits[j][digit].raw));
      }
    }
  }

  static HWY_INLINE Codes add_shorts(Codes left, Codes right) {
    const hn::Repartition<std::int16_t, FloatTag> shorts;
    return hn::BitCast(kCodes, hn::Add(hn::BitCast(shorts, left), hn::BitCast(shorts, right)));
  }

#if HWY_TARGET == HWY_AVX2
  static HWY_INLINE Codes multiply_bytes(Codes codes, Codes digits) {
    return {_mm256_maddubs_epi16(codes.raw, digits.raw)};
  }
  static HWY_INLINE Codes add_pairs(Codes shorts, std::int16_t factor) {
    return {_mm256_madd_epi16(shorts.raw, _mm256_set1_epi16(factor))};
  }
#else
  static HWY_INLINE Codes multiply_bytes(Codes codes, Codes digits) {
    return {_mm512_maddubs_epi16(codes.raw, digits.raw)};
  }
  static HWY_INLINE Codes add_pairs(Codes shorts, std::int16_t factor) {
    return {_mm512_madd_epi16(shorts.raw, _mm512_set1_epi16(factor))};
  }
#endif
};

#endif

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
