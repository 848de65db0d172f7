// The GEMM of Gaussian elimination, whose operands are parts of one matrix and are not packed.

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

template <class T, int kRows, int kVectors>
HWY_INLINE void subtract_tile(T* out, const T* left, const T* right, std::int64_t stride,
                              std::int64_t depth) {
  constexpr hn::ScalableTag<T> kTag;
  constexpr std::int64_t kWidth = hn::MaxLanes(kTag);
  hn::Vec<decltype(kTag)> sums[kRows][kVectors];
  ENVOI_UNROLL
  for (int i = 0; i < kRows; ++i) {
    ENVOI_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = hn::LoadU(kTag, out + i * stride + j * kWidth);
    }
  }
  for (std::int64_t k = 0; k < depth; ++k, right += stride) {
    ENVOI_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const auto multiple = hn::Set(kTag, left[i * stride + k]);
      ENVOI_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = hn::NegMulAdd(multiple, hn::LoadU(kTag, right + j * kWidth), sums[i][j]);
      }
    }
  }
  ENVOI_UNROLL
  for (int i = 0; i < kRows; ++i) {
    ENVOI_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      hn::StoreU(sums[i][j], kTag, out + i * stride + j * kWidth);
    }
  }
}

/// One strip of columns, whose part of `right` stays in the L1 cache.
template <class T, int kVectors>
HWY_NOINLINE void subtract_strip(T* out, const T* left, const T* right, std::int64_t stride,
                                 std::int64_t rows, std::int64_t depth) {
  constexpr int kRows = 5;
  std::int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) {
    subtract_tile<T, kRows, kVectors>(out + row * stride, left + row * stride, right, stride,
                                      depth);
  }
  for (; row < rows; ++row) {
    subtract_tile<T, 1, kVectors>(out + row * stride, left + row * stride, right, stride, depth);
  }
}

template <class T>
void subtract_as(const RankUpdate& update) {
  constexpr std::int64_t kWidth = hn::MaxLanes(hn::ScalableTag<T>());
  // A strip of `right` is then at most 16 KiB, and a block of `left` fits the L2 cache.
  constexpr std::int64_t kDeepestSlice = 128;
  constexpr std::int64_t kMostRows = 160;
  const std::int64_t stride = update.stride;
  for (std::int64_t k = 0; k < update.depth; k += kDeepestSlice) {
    const std::int64_t depth = std::min(kDeepestSlice, update.depth - k);
    const T* right = static_cast<const T*>(update.right) + k * stride;
    for (std::int64_t row = 0; row < update.rows; row += kMostRows) {
      const std::int64_t rows = std::min(kMostRows, update.rows - row);
      const T* left = static_cast<const T*>(update.left) + row * stride + k;
      T* out = static_cast<T*>(update.out) + row * stride;
      std::int64_t column = 0;
      for (; column + 2 * kWidth <= update.columns; column += 2 * kWidth) {
        subtract_strip<T, 2>(out + column, left, right + column, stride, rows, depth);
      }
      if (column < update.columns) {
        subtract_strip<T, 1>(out + column, left, right + column, stride, rows, depth);
      }
    }
  }
}

}  // namespace

void subtract_product(DType dtype, const RankUpdate& update) {
  return dtype == DType::Float32 ? subtract_as<float>(update) : subtract_as<double>(update);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
