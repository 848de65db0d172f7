// Flash attention in a half type, on the tensor cores. A warp takes 16 queries and kWarpKeys keys
// at a time. Where there are few queries, kKeyWarps warps share the keys and merge their results.

#include "attention_common.cuh"
#include "tensor_core.cuh"

constexpr int kQueryWarps = kTileQueries / 16;
constexpr int kTileKeys = kKeyWarps * kWarpKeys;

constexpr int kLaneKeys = kWarpKeys / 4;

/// Which key lies in a row of a tile. The order gives each lane the scores of kLaneKeys
/// neighbouring keys, so that it can load their mask in packs.
INLINE int key_in_row(uint32 row) {
  return row / kWarpKeys * kWarpKeys + row % 8 / 2 * kLaneKeys + row % kWarpKeys / 8 * 2 + row % 2;
}

/// As copy_chunk. A cache of another type passes through registers.
template <class T>
INLINE void bring_chunk(uint32 target, const Row<T>& row, int chunk, bool valid) {
  if constexpr (kSame<T, Element>) {
    copy_chunk(target, row.elements + chunk * 8, valid);
  } else {
    const RowChunk<T> part = valid ? RowChunk<T>(row, chunk) : RowChunk<T>();
    store_chunk(target, {part.pair(0), part.pair(1), part.pair(2), part.pair(3)});
  }
}

/// Rows of kSize elements in shared memory, padded with zeros to whole matrices, and then by a
/// chunk against bank conflicts.
template <int kSize>
struct Rows {
  static constexpr int kPadded = divide_up(kSize, 16) * 16;
  static constexpr int kBytes = (kPadded + 8) * 2;

  template <int kCount, bool kAreKeys, class RowAt>
  static INLINE void load(uint32 target, RowAt row_at, index_t first, index_t limit) {
    constexpr uint32 kChunks = kPadded / 8;
    UNROLL for (int start = 0; start < kCount * kChunks; start += kThreads) {
      const int row = (start + threadIdx.x) / kChunks;
      const int chunk = (start + threadIdx.x) % kChunks;
      const index_t position = first + (kAreKeys ? key_in_row(row) : row);
      if (kCount * kChunks % kThreads == 0 || row < kCount) {
        bring_chunk(target + row * kBytes + chunk * 16, row_at(position), chunk,
                    position < limit && chunk * 8 < kSize);
      }
    }
  }
};
using KeyRows = Rows<kKeySize>;
using ValueRows = Rows<kValueSize>;

constexpr int kStageBytes = kTileKeys * (KeyRows::kBytes + ValueRows::kBytes);
/// A staged row holds the sums, and then the peak and the total.
constexpr int kStagedPitch = ValueRows::kPadded + 8;

/// A lane's share of 16 queries. Index 0 is the row lane / 4, and index 1 is 8 rows below.
struct Progress {
  float peaks[2] = {negative_infinity(), negative_infinity()};
  float totals[2] = {};
  float sums[ValueRows::kPadded / 8][4] = {};
};

using Scores = float[kWarpKeys / 8][4];

INLINE void multiply_keys(Scores& scores, uint32 queries, uint32 keys) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int depth = 0; depth < KeyRows::kPadded; depth += 16) {
    uint32 left[4];
    load_matrices(left, queries + lane % 16 * KeyRows::kBytes + (depth + lane / 16 * 8) * 2);
    UNROLL for (int key = 0; key < kWarpKeys; key += 16) {
      uint32 right[4];
      const int row = key + lane / 16 * 8 + lane % 8;
      load_matrices(right, keys + row * KeyRows::kBytes + (depth + lane / 8 % 2 * 8) * 2);
      multiply_add(scores[key / 8], left, right[0], right[1]);
      multiply_add(scores[key / 8 + 1], left, right[2], right[3]);
    }
  }
}

/// Turns scores into weights, and rescales what came before to the new peaks.
INLINE void online_softmax(Scores& scores, Progress& progress) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float peak = progress.peaks[half];
    UNROLL for (auto& part : scores) {
      peak = fmaxf(peak, fmaxf(part[half * 2], part[half * 2 + 1]));
    }
    peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, 2));
    const float offset = offset_for(peak);
    const float decay = quick_exp2((progress.peaks[half] - offset) * kLog2E);
    progress.peaks[half] = peak;
    progress.totals[half] *= decay;
    UNROLL for (int i = half * 2; i < half * 2 + 2; ++i) {
      UNROLL for (auto& part : scores) {
        part[i] = quick_exp2((part[i] - offset) * kLog2E);
        progress.totals[half] += part[i];
      }
      UNROLL for (auto& part : progress.sums) {
        part[i] *= decay;
      }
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

INLINE float* staged_row(int key_warp, int query) {
  return reinterpret_cast<float*>(shared_memory) + (key_warp * kTileQueries + query) * kStagedPitch;
}

INLINE void stage(const Progress& progress, int key_warp, int first_query) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int half = 0; half < 2; ++half) {
    float* row = staged_row(key_warp, first_query + half * 8 + lane / 4);
    UNROLL for (int column = 0; column < ValueRows::kPadded; column += 8) {
      const float* pair = &progress.sums[column / 8][half * 2];
      *reinterpret_cast<float2*>(row + staged_column(column + lane % 4 * 2)) = {pair[0], pair[1]};
    }
    float total = progress.totals[half];
    total += __shfl_xor_sync(0xffffffff, total, 1);
    total += __shfl_xor_sync(0xffffffff, total, 2);
    if (lane % 4 == 0) {
      *reinterpret_cast<float2*>(row + ValueRows::kPadded) = {progress.peaks[half], total};
    }
  }
}

INLINE void merge_and_store(const Arguments& arguments, const Assignment& work) {
  constexpr uint32 kGroups = kValueSize / kWidth;
  UNROLL for (int start = 0; start < kTileQueries * kGroups; start += kThreads) {
    const int query = (start + threadIdx.x) / kGroups;
    const int group = (start + threadIdx.x) % kGroups;
    if (query >= kTileQueries || work.first_query + query >= work.query_count(arguments)) {
      break;
    }
    float peak = negative_infinity();
    UNROLL for (int warp = 0; warp < kKeyWarps; ++warp) {
      peak = fmaxf(peak, staged_row(warp, query)[ValueRows::kPadded]);
    }
    float total = 0;
    float values[kWidth] = {};
    UNROLL for (int warp = 0; warp < kKeyWarps; ++warp) {
      const float* row = staged_row(warp, query);
      const float share =
          kKeyWarps == 1 ? 1 : quick_exp2((row[ValueRows::kPadded] - offset_for(peak)) * kLog2E);
      total = fmaf(row[ValueRows::kPadded + 1], share, total);
      add_staged(values, row, group, share);
    }
    const float factor = normalizer(total + sink_weight(arguments, work.head, peak));
    UNROLL for (float& value : values) {
      value *= factor;
    }
    evaluate<Body>(arguments, work.row_of(arguments, work.first_query + query),
                   work.head * kGroups + group, values);
  }
}

INLINE void run(const Arguments& arguments) {
  const int lane = threadIdx.x % 32;
  const int warp_query = threadIdx.x / 32 % kQueryWarps * 16;
  const int key_warp = threadIdx.x / 32 / kQueryWarps;
  const uint32 queries = shared_address(shared_memory);
  const auto keys_of = [&](uint32 step) {
    return queries + kTileQueries * KeyRows::kBytes + step % 2 * kStageBytes;
  };
  const auto values_of = [&](int step) { return keys_of(step) + kTileKeys * KeyRows::kBytes; };

  const Assignment work = await_assignment(arguments);
  if (!work.exists()) {
    return;
  }
  const index_t first_query = work.first_query + warp_query + lane / 4;
  KeyRows::load<kTileQueries, false>(
      queries, [&](index_t at) { return work.query(arguments, at); }, work.first_query,
      work.query_count(arguments));
  const KeyRange ranges[2] = {work.range_of(arguments, first_query),
                              work.range_of(arguments, first_query + 8)};
  const KeyRange whole = whole_range(arguments, work);
  const auto load_step = [&](int step) {
    const index_t first = whole.first + step * kTileKeys;
    const index_t limit = HAS_POSITIONS ? whole.limit : kKeys;
    KeyRows::load<kTileKeys, true>(
        keys_of(step), [&](index_t at) { return work.key(arguments, at); }, first, limit);
    ValueRows::load<kTileKeys, true>(
        values_of(step), [&](index_t at) { return work.value(arguments, at); }, first, limit);
    commit_copies();
  };
  load_step(0);

  Progress progress;
  // A block that sees no key takes a step too, in which it waits for its copies.
  const index_t count = op::maximum<index_t>(whole.limit - whole.first, 1);
  const int steps = kKeys <= kTileKeys ? 1 : (count + kTileKeys - 1) / kTileKeys;
  NO_UNROLL for (int step = 0; step < steps; ++step) {
    const index_t first_key =
        whole.first + step * kTileKeys + key_warp * kWarpKeys + lane % 4 * kLaneKeys;
    Bias biases[2][kLaneKeys / kMaskWidth];
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int key = 0; key < kLaneKeys; key += kMaskWidth) {
        biases[half][key / kMaskWidth].fetch(arguments, work, first_query + half * 8,
                                             first_key + key);
      }
    }
    await_copies<0>();
    __syncthreads();
    if (step + 1 < steps) {
      load_step(step + 1);
    }

    Scores scores = {};
    multiply_keys(scores, queries + warp_query * KeyRows::kBytes,
                  keys_of(step) + key_warp * kWarpKeys * KeyRows::kBytes);
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int key = 0; key < kLaneKeys; ++key) {
        float& score = scores[key / 2][half * 2 + key % 2];
        const float bias = biases[half][key / kMaskWidth].get(arguments, key % kMaskWidth);
        score = score_of(score, bias, ranges[half].excludes(first_key + key));
      }
    }
    online_softmax(scores, progress);
    multiply_values(scores, values_of(step) + key_warp * kWarpKeys * ValueRows::kBytes, progress);
  }

  __syncthreads();
  stage(progress, key_warp, warp_query);
  __syncthreads();
  merge_and_store(arguments, work);
}
