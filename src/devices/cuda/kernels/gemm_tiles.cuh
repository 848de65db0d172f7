#pragma once

// How the operand tiles of a product lie in shared memory, and how they are multiplied. A tile has
// 128 bytes of depth in each row, with the row's chunks permuted as Hopper's 128-byte swizzle
// wants them, which also spares ldmatrix any bank conflict.

#include "followers.cuh"
#include "tensor_core.cuh"

constexpr int kRowBytes = 128;
constexpr int kTileDepth = kRowBytes / sizeof(Element);
constexpr int kChunkDepth = kTileDepth / 8;
constexpr int kLeftBytes = kTileRows * kRowBytes;
constexpr int kRightBytes = kTileColumns * kRowBytes;
constexpr int kStageBytes = kLeftBytes + (IS_SPLIT ? 2 : 1) * kRightBytes;
/// A slab is the 64 rows that four warps multiply together. Each such warpgroup of the team that
/// shares a tile takes kSlabs of them.
constexpr int kSlabs = kTileRows / 64 / kTeamWarpgroups;

using Sums = Sum[kSlabs][kTileColumns / 2];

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

/// One instruction takes a slice of two chunks. A step holds no more than kUnbrokenDepth.
constexpr int kSlices = lesser<int64>(divide_up(kUnbrokenDepth, 2 * kChunkDepth), 4);

/// A warp's 16 rows of a slab, as an instruction takes them from registers.
INLINE void load_left_slice(uint32 (&left)[4], uint32 stage, int slab, int slice) {
  const int lane = threadIdx.x % 32;
  const int row = first_row_of_warp(slab) + lane % 16;
  load_matrices(left, stage + chunk_offset(row, slice * 2 + lane / 16));
}

#if IS_SPLIT

#include "gemm_split.cuh"

#elif USES_WGMMA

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
      load_left_slice(left[slab], stage, slab, slice);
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

/// Has `multiply(sums, step)` start each step, and waits for the last. The tensor cores sum only
/// kRunSteps of them at a time.
template <class Multiply>
INLINE void sum_steps(Sums& sums, Multiply multiply) {
  const auto sum_run = [&](Sums& run, int first, int end) {
    pin(run);
    NO_UNROLL for (int step = first; step < end; ++step) {
      multiply(run, step);
    }
    await_products<0>();
    pin(run);
  };
  if constexpr (kRunSteps == kSteps) {
    sum_run(sums, 0, kSteps);
  } else {
    NO_UNROLL for (int first = 0; first < kSteps; first += kRunSteps) {
      Sums run = {};
      sum_run(run, first, lesser(first + kRunSteps, kSteps));
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        UNROLL for (int i = 0; i < kTileColumns / 2; ++i) {
          sums[slab][i] += run[slab][i];
        }
      }
    }
  }
}
