#pragma once

// How the operand tiles of a product lie in shared memory, and how they are multiplied. A tile has
// 64 elements of depth in each row, with the row's chunks permuted as Hopper's 128-byte swizzle
// wants them, which also spares ldmatrix any bank conflict.

#include "followers.cuh"
#include "tensor_core.cuh"

constexpr int kTileDepth = 64;
constexpr int kRowBytes = 128;
constexpr int kLeftBytes = kTileRows * kRowBytes;
constexpr int kStageBytes = kLeftBytes + kTileColumns * kRowBytes;
/// A slab is the 64 rows that four warps multiply together. Each such warpgroup of the team that
/// shares a tile takes kSlabs of them.
constexpr int kSlabs = kTileRows / 64 / kTeamWarpgroups;

using Sums = float[kSlabs][kTileColumns / 2];

INLINE uint32 chunk_offset(int row, int chunk) {
  return row * kRowBytes + (chunk ^ row % 8) * 16;
}

INLINE int first_row_of_warpgroup() {
  return threadIdx.x / 128 % kTeamWarpgroups * kSlabs * 64;
}

/// The first of the 16 rows that this warp has in a slab.
INLINE int first_row_of_warp(int slab) {
  return first_row_of_warpgroup() + slab * 64 + threadIdx.x / 32 % 4 * 16;
}

constexpr int kSlices = lesser<int64>(divide_up(kDepth, 16), kTileDepth / 16);

#if USES_WGMMA

#include "hopper.cuh"

INLINE void start_multiplying(Sums& sums, uint32 stage) {
  const uint64 left = describe_tile(stage + first_row_of_warpgroup() * kRowBytes);
  const uint64 right = describe_tile(stage + kLeftBytes);
  begin_products();
  UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      wgmma(sums[slab], left + (slab * 64 * kRowBytes + slice * 32) / 16, right + slice * 32 / 16);
    }
  }
  commit_products();
}

#else

INLINE void publish_tile() {}

INLINE void pin(Sums&) {}

INLINE void start_multiplying(Sums& sums, uint32 stage) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    uint32 left[kSlabs][4];
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      const int row = first_row_of_warp(slab) + lane % 16;
      load_matrices(left[slab], stage + chunk_offset(row, slice * 2 + lane / 16));
    }
    UNROLL for (int column = 0; column < kTileColumns; column += 16) {
      uint32 right[4];
      const int row = column + lane / 16 * 8 + lane % 8;
      load_matrices(right, stage + kLeftBytes + chunk_offset(row, slice * 2 + lane / 8 % 2));
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_add(&sums[slab][column / 2], left[slab], right[0], right[1]);
        multiply_add(&sums[slab][column / 2 + 4], left[slab], right[2], right[3]);
      }
    }
  }
}

template <int kPending>
INLINE void await_products() {}

#endif
