#pragma once

// The products of attention_tiled.cuh in a half type.

INLINE void multiply_keys(Scores& scores, uint32 queries, uint32 keys) {
  UNROLL for (int chunk = 0; chunk < KeyRows::kPadded / 8; chunk += 2) {
    uint32 left[4];
    load_queries(left, queries, chunk);
    UNROLL for (int key = 0; key < kWarpKeys; key += 16) {
      uint32 right[4];
      load_keys(right, keys, key, chunk);
      multiply_add(scores[key / 8], left, right[0], right[1]);
      multiply_add(scores[key / 8 + 1], left, right[2], right[3]);
    }
  }
}

/// Two values of a half type, with infinities replaced by the largest finite values.
INLINE uint32 finite_pair(uint32 pair) {
  if constexpr (kSame<Element, float16>) {
    asm("min.f16x2 %0, %0, %1; max.f16x2 %0, %0, %2;"
        : "+r"(pair)
        : "r"(0x7bff7bff), "r"(0xfbfffbff));
  } else {
    asm("min.bf16x2 %0, %0, %1; max.bf16x2 %0, %0, %2;"
        : "+r"(pair)
        : "r"(0x7f7f7f7f), "r"(0xff7fff7f));
  }
  return pair;
}

/// With kWideWeights, what rounding took from the weights is multiplied too. That may be 0 or
/// negative, so it must not meet an infinity.
INLINE void multiply_values(const Scores& weights, uint32 values, Progress& progress) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int key = 0; key < kWarpKeys; key += 16) {
    uint32 left[4];
    uint32 rest[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float* pair = &weights[key / 8 + i / 2][i % 2 * 2];
      left[i] = encode_pair<Element>(pair[0], pair[1]);
      if constexpr (kWideWeights) {
        const Pack<Element, 2> rounded{{left[i]}};
        rest[i] = encode_pair<Element>(pair[0] - rounded[0], pair[1] - rounded[1]);
      }
    }
    UNROLL for (int column = 0; column < ValueRows::kPadded; column += 16) {
      uint32 right[4];
      load_transposed_matrices(
          right, values + (key + lane % 16) * ValueRows::kBytes + (column + lane / 16 * 8) * 2);
      multiply_add(progress.sums[column / 8], left, right[0], right[1]);
      multiply_add(progress.sums[column / 8 + 1], left, right[2], right[3]);
      if constexpr (kWideWeights) {
        UNROLL for (uint32& pair : right) {
          pair = finite_pair(pair);
        }
        multiply_add(progress.sums[column / 8], rest, right[0], right[1]);
        multiply_add(progress.sums[column / 8 + 1], rest, right[2], right[3]);
      }
    }
  }
}

INLINE void stage_sums(float* row, const Progress& progress, int half) {
  UNROLL for (int column = 0; column < ValueRows::kPadded; column += 8) {
    const float* pair = &progress.sums[column / 8][half * 2];
    store_pack<2>(row + staged_column(column + threadIdx.x % 4 * 2), {pair[0], pair[1]});
  }
}
