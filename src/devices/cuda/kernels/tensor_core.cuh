#pragma once

// Warp-wide matrix instructions, for the half type Element.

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

/// Adds the product of a 16 x 16 and a 16 x 8 matrix to four sums. Those of a lane are in row
/// lane / 4 and then 8 rows below, each at column lane % 4 * 2 and the next.
INLINE void multiply_add(float* sums, const uint32 (&a)[4], uint32 b0, uint32 b1) {
#define MULTIPLY_ADD(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<Element, float16>) {
    MULTIPLY_ADD("f16");
  } else {
    MULTIPLY_ADD("bf16");
  }
}

/// Where a column lies in a row of float32 results in shared memory. Swapping the halves of some
/// groups of 8 lets neighbouring threads read whole groups without bank conflicts.
INLINE int staged_column(int column) {
  return column ^ (column >> 3 & 4);
}

/// Adds `factor` times one group of such a row to `values`.
INLINE void add_staged(float* values, const float* row, int group, float factor) {
  constexpr int kPiece = lesser(kWidth, 4);
  UNROLL for (int first = 0; first < kWidth; first += kPiece) {
    const auto piece = load_pack<kPiece>(row + staged_column(group * kWidth + first));
    UNROLL for (int lane = 0; lane < kPiece; ++lane) {
      values[first + lane] = fmaf(piece[lane], factor, values[first + lane]);
    }
  }
}
