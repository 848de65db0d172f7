// Strided copies of a matrix.

#include <utility>

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

/// Bits of any dtype of that size.
template <class T>
struct __attribute__((may_alias)) Element {
  T bits;
};

/// Rows are often too short to be worth a call to memcpy.
HWY_INLINE void copy_bytes(void* to, const void* from, std::int64_t bytes) {
  constexpr std::int64_t kChunk = std::max<std::int64_t>(kLanes * sizeof(float), 16);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if (bytes < kChunk) {
    const __mmask64 wanted = _bzhi_u64(~0ULL, bytes);
    _mm512_mask_storeu_epi8(to, wanted, _mm512_maskz_loadu_epi8(wanted, from));
    return;
  }
#endif
  if (bytes < kChunk || bytes > 1024) {
    std::memcpy(to, from, bytes);
    return;
  }
  const hn::ScalableTag<std::uint8_t> tag;
  const std::int64_t lanes = hn::Lanes(tag);
  auto* target = static_cast<std::uint8_t*>(to);
  const auto* source = static_cast<const std::uint8_t*>(from);
  for (std::int64_t i = 0; i < bytes - lanes; i += lanes) {
    hn::StoreU(hn::LoadU(tag, source + i), tag, target + i);
  }
  hn::StoreU(hn::LoadU(tag, source + bytes - lanes), tag, target + bytes - lanes);
}

template <class T>
HWY_INLINE void copy_row(Element<T>* HWY_RESTRICT to, std::int64_t to_step,
                         const Element<T>* HWY_RESTRICT from, std::int64_t from_step,
                         std::int64_t count) {
  if (to_step == 1 && from_step == 0) {
    const T bits = from->bits;
    for (std::int64_t i = 0; i < count; ++i) {
      to[i].bits = bits;
    }
  } else if (to_step == 1 && from_step == -1) {
    for (std::int64_t i = 0; i < count; ++i) {
      to[i].bits = from[-i].bits;
    }
  } else if (to_step == 1 && from_step == 2) {
    // One part of complex numbers. The compiler vectorizes a stride that it knows.
    for (std::int64_t i = 0; i < count; ++i) {
      to[i].bits = from[2 * i].bits;
    }
  } else {
    ENVOI_UNROLL
    for (std::int64_t i = 0; i < count; ++i) {
      to[i * to_step].bits = from[i * from_step].bits;
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
/// to[r * to_stride + c] = from[c * from_stride + r], for at least 4 rows and columns.
void transpose(float* to, std::int64_t to_stride, const float* from, std::int64_t from_stride,
               std::int64_t rows, std::int64_t columns) {
  const hn::Full128<float> tag;
  for (std::int64_t row = 0; row < rows; row += 4) {
    for (std::int64_t column = 0; column < columns; column += 4) {
      // The last square overlaps the one before it.
      const std::int64_t r = std::min(row, rows - 4);
      const std::int64_t c = std::min(column, columns - 4);
      const float* source = from + c * from_stride + r;
      const auto in0 = hn::LoadU(tag, source);
      const auto in1 = hn::LoadU(tag, source + from_stride);
      const auto in2 = hn::LoadU(tag, source + 2 * from_stride);
      const auto in3 = hn::LoadU(tag, source + 3 * from_stride);
      const auto even_low = hn::InterleaveLower(tag, in0, in2);
      const auto even_high = hn::InterleaveUpper(tag, in0, in2);
      const auto odd_low = hn::InterleaveLower(tag, in1, in3);
      const auto odd_high = hn::InterleaveUpper(tag, in1, in3);
      float* target = to + r * to_stride + c;
      hn::StoreU(hn::InterleaveLower(tag, even_low, odd_low), tag, target);
      hn::StoreU(hn::InterleaveUpper(tag, even_low, odd_low), tag, target + to_stride);
      hn::StoreU(hn::InterleaveLower(tag, even_high, odd_high), tag, target + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(tag, even_high, odd_high), tag, target + 3 * to_stride);
    }
  }
}

/// The three planes of a picture, as channels-last pixels.
template <class T>
void interleave_planes(T* to, const T* from, std::int64_t plane, std::int64_t count) {
  const hn::ScalableTag<T> tag;
  const std::int64_t lanes = hn::Lanes(tag);
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    hn::StoreInterleaved3(hn::LoadU(tag, from + i), hn::LoadU(tag, from + plane + i),
                          hn::LoadU(tag, from + 2 * plane + i), tag, to + 3 * i);
  }
  for (; i < count; ++i) {
    for (std::int64_t channel = 0; channel < 3; ++channel) {
      std::memcpy(to + 3 * i + channel, from + channel * plane + i, sizeof(T));
    }
  }
}
#endif

template <class T>
void copy(void* to, Strides to_strides, const void* from, Strides from_strides, std::int64_t rows,
          std::int64_t columns) {
  const bool short_rows = columns < 4 && rows > columns;
  if (short_rows || (to_strides.row == 1 && to_strides.column != 1 && rows >= 4)) {
    std::swap(rows, columns);
    std::swap(to_strides.row, to_strides.column);
    std::swap(from_strides.row, from_strides.column);
  }
  auto* target = static_cast<Element<T>*>(to);
  const auto* source = static_cast<const Element<T>*>(from);
  if (to_strides.column == 1 && from_strides.column == 1) {
    for (std::int64_t row = 0; row < rows; ++row) {
      copy_bytes(target + row * to_strides.row, source + row * from_strides.row,
                 columns * sizeof(T));
    }
    return;
  }
#if HWY_TARGET != HWY_SCALAR
  if (rows == 3 && to_strides.row == 1 && to_strides.column == 3 && from_strides.column == 1) {
    interleave_planes(static_cast<T*>(to), static_cast<const T*>(from), from_strides.row, columns);
    return;
  }
  if (sizeof(T) == 4 && to_strides.column == 1 && from_strides.row == 1 &&
      from_strides.column != 0 && rows >= 4 && columns >= 4) {
    transpose(static_cast<float*>(to), to_strides.row, static_cast<const float*>(from),
              from_strides.column, rows, columns);
    return;
  }
#endif
  for (std::int64_t row = 0; row < rows; ++row) {
    copy_row(target + row * to_strides.row, to_strides.column, source + row * from_strides.row,
             from_strides.column, columns);
  }
}

}  // namespace

void pair_rows(float* panel, const std::uint16_t* from, std::int64_t stride, std::int64_t rows,
               std::int64_t columns) {
  static constexpr std::uint16_t kZeros[kPanelWidth] = {};
  auto* pairs = reinterpret_cast<Element<std::uint32_t>*>(panel);
  for (std::int64_t row = 0; row < rows; row += 2, pairs += kPanelWidth) {
    const std::uint16_t* HWY_RESTRICT even = from + row * stride;
    const std::uint16_t* HWY_RESTRICT odd = row + 1 < rows ? even + stride : kZeros;
    const auto pair = [&](std::int64_t i) { return even[i] | std::uint32_t{odd[i]} << 16U; };
    if (columns == kPanelWidth) {
      for (std::int64_t i = 0; i < kPanelWidth; ++i) {
        pairs[i].bits = pair(i);
      }
    } else {
      for (std::int64_t i = 0; i < kPanelWidth; ++i) {
        pairs[i].bits = i < columns ? pair(i) : 0;
      }
    }
  }
}

Copy find_copy(std::size_t element_bytes) {
  switch (element_bytes) {
    case 1:
      return copy<std::uint8_t>;
    case 2:
      return copy<std::uint16_t>;
    case 4:
      return copy<std::uint32_t>;
    default:
      return copy<std::uint64_t>;
  }
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
