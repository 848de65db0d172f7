#pragma once

// The products of attention_tiled.cuh with float32's accuracy, as three in TF32 (3xTF32). An
// operand is a high part and what that leaves, and only the product of two low parts is left out.
//
// The tensor cores truncate as they add, so the products of high parts are added there only
// kShortDepth at a time. Those with a low part, the corrections, are 2^11 times smaller.

constexpr int kShortDepth = 32;

/// The four numbers that a lane has of an operand.
struct Split {
  uint32 high[4];
  uint32 low[4];

  INLINE void set(int i, float number) {
    // About half of TF32's last place, so that dropping bits rounds. An addition to the bits would
    // make a NaN zero, and the largest numbers infinite.
    constexpr float kHalfUp = 1 + 0x1.6p-12f;
    high[i] = __float_as_uint(__fmul_rz(number, kHalfUp));
    low[i] = __float_as_uint(number - __uint_as_float(high[i] & 0xffffe000));
  }
};

/// As multiply_add, for a depth of 8. The tensor cores ignore the lowest 13 bits of an operand.
INLINE void multiply_add_tf32(float (&sums)[4], const uint32 (&a)[4], const uint32* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// Adds a product of 16 rows, 16 columns and a depth of kSlices times 8 to two sets of sums.
template <int kSlices>
INLINE void add_short_product(float (*sums)[4], float (*corrections)[4],
                              const Split (&left)[kSlices], const Split (&right)[kSlices]) {
  UNROLL for (int side = 0; side < 2; ++side) {
    float partial[4] = {};
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      multiply_add_tf32(corrections[side], left[slice].low, right[slice].high + side * 2);
      multiply_add_tf32(partial, left[slice].high, right[slice].high + side * 2);
      multiply_add_tf32(corrections[side], left[slice].high, right[slice].low + side * 2);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[side][i] += partial[i];
    }
  }
}

/// An infinity's low part is NaN. The high parts alone then give what float32 would.
template <int kCount>
INLINE void correct(float (&sums)[kCount][4], const float (&corrections)[kCount][4]) {
  UNROLL for (int i = 0; i < kCount * 4; ++i) {
    if (isfinite(corrections[i / 4][i % 4])) {
      sums[i / 4][i % 4] += corrections[i / 4][i % 4];
    }
  }
}

INLINE Split split(const uint32 (&words)[4]) {
  Split parts;
  UNROLL for (int i = 0; i < 4; ++i) {
    parts.set(i, __uint_as_float(words[i]));
  }
  return parts;
}

INLINE void multiply_keys(Scores& scores, uint32 queries, uint32 keys) {
  constexpr int kSlices = (KeyRows::kPadded % kShortDepth == 0 ? kShortDepth : 16) / 8;
  Scores corrections = {};
  UNROLL for (int chunk = 0; chunk < KeyRows::kPadded / 4; chunk += 2 * kSlices) {
    uint32 words[4];
    Split left[kSlices];
    UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      load_queries(words, queries, chunk + 2 * slice);
      left[slice] = split(words);
    }
    UNROLL for (int key = 0; key < kWarpKeys; key += 16) {
      Split right[kSlices];
      UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        load_keys(words, keys, key, chunk + 2 * slice);
        right[slice] = split(words);
      }
      add_short_product(scores + key / 8, corrections + key / 8, left, right);
    }
  }
  correct(scores, corrections);
}

/// A lane's two neighbouring weights stand for its two places in the depth, so it loads the values
/// of those keys. Of 16 columns, the even ones go to the first set of sums, so that it loads pairs.
INLINE void multiply_values(const Scores& weights, uint32 values, Progress& progress) {
  constexpr int kSlices = (kWarpKeys % kShortDepth == 0 ? kShortDepth : 16) / 8;
  constexpr int kPitch = ValueRows::kBytes / 4;
  const int lane = threadIdx.x % 32;
  const float* own = static_cast<const float*>(__cvta_shared_to_generic(values)) +
                     lane % 4 * 2 * kPitch + lane / 4 * 2;
  float corrections[ValueRows::kPadded / 8][4] = {};
  UNROLL for (int key = 0; key < kWarpKeys; key += 8 * kSlices) {
    Split left[kSlices];
    UNROLL for (int i = 0; i < 4 * kSlices; ++i) {
      left[i / 4].set(i % 4, weights[key / 8 + i / 4][i % 2 * 2 + i % 4 / 2]);
    }
    UNROLL for (int column = 0; column < ValueRows::kPadded; column += 16) {
      Split right[kSlices];
      UNROLL for (int i = 0; i < 2 * kSlices; ++i) {
        const Pack<float, 2> pair = load_pack<2>(own + (key + i / 2 * 8 + i % 2) * kPitch + column);
        right[i / 2].set(i % 2, pair[0]);
        right[i / 2].set(i % 2 + 2, pair[1]);
      }
      add_short_product(progress.sums + column / 8, corrections + column / 8, left, right);
    }
  }
  correct(progress.sums, corrections);
}

INLINE void stage_sums(float* row, const Progress& progress, int half) {
  UNROLL for (int column = 0; column < ValueRows::kPadded; column += 16) {
    const float* even = &progress.sums[column / 8][half * 2];
    const float* odd = &progress.sums[column / 8 + 1][half * 2];
    store_pack<4>(row + staged_column(column + threadIdx.x % 4 * 4),
                  {even[0], odd[0], even[1], odd[1]});
  }
}
