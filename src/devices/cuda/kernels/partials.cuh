#pragma once

// Attention whose keys are divided among warps and blocks (split-K, or flash decoding).

#include "scores.cuh"

/// What some of the keys give, with their weights taken relative to the largest score.
template <int kColumns>
struct alignas(16) Partial {
  float sums[kColumns];
  float peak;
  float total;
};

template <int kColumns>
INLINE void put(Partial<kValueSize>& whole, int first_column, const Partial<kColumns>& part) {
  store_pack(whole.sums + first_column, part.sums);
  if (first_column == 0) {
    whole.peak = part.peak;
    whole.total = part.total;
  }
}

/// Adds one column of the first `count`, but at most kMost, to `merged`.
template <int kMost>
INLINE Partial<1> merge(const Partial<kValueSize>* partials, int count, int column,
                        Partial<1> merged = {{}, negative_infinity(), 0}) {
  Partial<1> parts[kMost];
  float peak = merged.peak;
  UNROLL for (int i = 0; i < kMost; ++i) {
    parts[i] = {{}, negative_infinity(), 0};
    if (i < count) {
      parts[i] = {{partials[i].sums[column]}, partials[i].peak, partials[i].total};
    }
    peak = larger(peak, parts[i].peak);
  }
  const float decay = weight_of(merged.peak, peak);
  merged = {{merged.sums[0] * decay}, peak, merged.total * decay};
  UNROLL for (const Partial<1>& part : parts) {
    const float weight = weight_of(part.peak, peak);
    merged.total = fmaf(weight, part.total, merged.total);
    merged.sums[0] = fmaf(weight, part.sums[0], merged.sums[0]);
  }
  return merged;
}
