#pragma once

// Warp-wide matrix instructions, for Element: a half type, or bytes at twice the depth.

#include "shared_memory.cuh"

/// Loads four 8 x 8 matrices. Each lane names one row of them.
INLINE void load_matrices(uint32 (&parts)[4], uint32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(row)
               : "memory");
}

INLINE void load_transposed_matrices(uint32 (&parts)[4], uint32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
               : "r"(row)
               : "memory");
}

/// Of an 8 x 8 matrix, of which a lane has row lane / 4, at column lane % 4 * 2 and the next.
INLINE uint32 transpose_matrix(uint32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

#define MULTIPLY_ADD(form, sum)                                          \
  asm("mma.sync.aligned.m16n8" form                                      \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// Adds the product of a 16 x 16 and a 16 x 8 matrix to four sums. Those of a lane are in row
/// lane / 4 and then 8 rows below, each at column lane % 4 * 2 and the next.
INLINE void multiply_add(float* sums, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  if constexpr (kSame<Element, float16>) {
    MULTIPLY_ADD("k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<Element, uint8>) {
    MULTIPLY_ADD("k32.row.col.f32.e4m3.e4m3.f32", "+f");
  } else {
    MULTIPLY_ADD("k16.row.col.f32.bf16.bf16.f32", "+f");
  }
}

/// The same for unsigned by signed bytes.
INLINE void multiply_add(int32* sums, const uint32 (&a)[4], uint32 b0, uint32 b1) {
  MULTIPLY_ADD("k32.row.col.s32.u8.s8.s32", "+r");
}

/// Where a column lies in a row of 32-bit results in shared memory. Swapping the halves of some
/// groups of 8 lets neighbouring threads read whole groups without bank conflicts.
INLINE int staged_column(int column) {
  return column ^ (column >> 3 & 4);
}

/// Adds `factor` times one group of such a row to `values`.
template <class Number>
INLINE void add_staged(Number* values, const Number* row, int group, Value<Number> factor) {
  constexpr int kPiece = lesser(kWidth, 4);
  UNROLL for (int first = 0; first < kWidth; first += kPiece) {
    const auto piece = load_pack<kPiece>(row + staged_column(group * kWidth + first));
    UNROLL for (int lane = 0; lane < kPiece; ++lane) {
      Number& value = values[first + lane];
      if constexpr (kIsFloat<Number>) {
        value = fmaf(piece[lane], factor, value);
      } else {
        value = op::add(op::multiply(piece[lane], factor), value);
      }
    }
  }
}
