#pragma once

// float32 on the tensor cores as three TF32 products (3xTF32). Each number is a high part of 11
// bits plus a rest, and the product of two rests is left out of deep sums. The left operand is
// split in registers. The right tile serves as its own high part, since the tensor cores ignore the
// 13 bits that TF32 lacks, and its rests are written to a tile after it.

#include "geometry.cuh"
#include "hopper.cuh"

constexpr uint32 kTf32Bits = 0xffffe000;
/// Adding it before bits are dropped rounds to the nearest.
constexpr uint32 kHalfTf32Unit = 0x1000;

/// A plain float32 sum of few terms is so accurate that the product of the rests would be missed.
/// The time of such a step is mostly that of moving memory.
constexpr bool kMultipliesRests = kDepth <= 256;

INLINE uint32 rest_of(uint32 number, uint32 high) {
  return __float_as_uint(__uint_as_float(number) - __uint_as_float(high));
}

/// kWorkers threads share the tile, and each takes the chunks that gemm_loaders.cuh has it copy.
template <int kWorkers>
INLINE void split_right_tile(uint32 stage, int worker) {
  const uint32 own = stage + kLeftBytes + chunk_offset(worker / 8, worker % 8);
  auto* chunks = static_cast<Pack<uint32, 4>*>(__cvta_shared_to_generic(own));
  constexpr int kChunks = kRightBytes / 16;
  UNROLL for (int first = 0; first < kChunks; first += kWorkers) {
    if (first + kWorkers <= kChunks || first + worker < kChunks) {
      Pack<uint32, 4> chunk = chunks[first];
      UNROLL for (uint32& number : chunk.words) {
        number = rest_of(number, number & kTf32Bits) + kHalfTf32Unit;
      }
      chunks[kChunks + first] = chunk;
    }
  }
}

/// It returns when the step is done. The tensor cores truncate as they add, so they get the sum of
/// only one step, from its smallest terms.
INLINE void start_multiplying(Sums& sums, uint32 stage) {
  const uint64 right = describe_tile(stage + kLeftBytes);
  const uint64 right_rests = describe_tile(stage + kLeftBytes + kRightBytes);
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    uint32 highs[kSlices][4];
    uint32 rests[kSlices][4];
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      uint32 numbers[4];
      load_left_slice(numbers, stage, slab, slice);
      UNROLL for (int i = 0; i < 4; ++i) {
        highs[slice][i] = (numbers[i] + kHalfTf32Unit) & kTf32Bits;
        rests[slice][i] = rest_of(numbers[i], highs[slice][i]);
      }
    }
    pin(highs);
    pin(rests);

    float step[kTileColumns / 2];
    begin_products();
    first_wgmma(step, rests[0], right);
    UNROLL for (int slice = 1; slice < kSlices; ++slice) {
      wgmma(step, rests[slice], right + slice * 32 / 16);
    }
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      wgmma(step, highs[slice], right_rests + slice * 32 / 16);
      if constexpr (kMultipliesRests) {
        wgmma(step, rests[slice], right_rests + slice * 32 / 16);
      }
    }
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      wgmma(step, highs[slice], right + slice * 32 / 16);
    }
    commit_products();
    await_products<0>();
    pin(step);
    pin(highs);
    pin(rests);
    UNROLL for (int i = 0; i < kTileColumns / 2; ++i) {
      sums[slab][i] += step[i];
    }
  }
}

/// One result over kSteps of the depth from `first_depth` on, in plain float32.
INLINE float plain_sum(const Arguments& arguments, index_t section, index_t row, index_t column,
                       index_t first_depth) {
  if (row >= kRows || column >= kColumns) {
    return 0;
  }
  const Point origin = window_origin(arguments, row);
  const float* inputs = arguments.left + section * kSectionInputs * kChannelPitch;
  const float* weights = arguments.weights + (section * kColumns + column) * kRightColumnPitch;
  const index_t end = lesser<index_t>(first_depth + kSteps * kTileDepth, kDepth);
  float sum = 0;
  NO_UNROLL for (index_t depth = first_depth; depth < end && !isnan(sum); ++depth) {
    const Point tap = tap_distance(arguments, depth / kSectionInputs);
    const index_t offset = origin.offset + tap.offset + depth % kSectionInputs * kChannelPitch;
    const float input = is_inside(arguments, origin, tap) ? inputs[offset] : 0;
    sum = fmaf(input, weights[depth * kRightDepthPitch], sum);
  }
  return sum;
}

/// An infinity has no rest, so a sum that is not finite is replaced by what `compute(row, column)`
/// gives for its place in the tile.
template <class Compute>
INLINE void mend_sums(Sums& sums, Compute compute) {
  constexpr int kCount = kTileColumns / 2;
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    float zeros[4] = {};
    UNROLL for (int i = 0; i < kCount; ++i) {
      zeros[i % 4] = fmaf(sums[slab][i], 0, zeros[i % 4]);
    }
    if (zeros[0] + zeros[1] + (zeros[2] + zeros[3]) == 0) {
      continue;
    }
    // Registers cannot be indexed, so the sums move past the first.
    NO_UNROLL for (int place = 0; place < kCount; ++place) {
      float sum = sums[slab][0];
      if (!isfinite(sum)) {
        sum = compute(first_row_of_warp(slab) + place / 2 % 2 * 8 + threadIdx.x % 32 / 4,
                      place / 4 * 8 + threadIdx.x % 4 * 2 + place % 2);
      }
      UNROLL for (int i = 1; i < kCount; ++i) {
        sums[slab][i - 1] = sums[slab][i];
      }
      sums[slab][kCount - 1] = sum;
    }
  }
}
