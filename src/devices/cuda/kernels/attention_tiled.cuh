// Flash attention on the tensor cores of any GPU. A warp takes 16 queries and kWarpKeys keys at a
// time. Where there are few queries, kKeyWarps warps share the keys and merge their results.

#include "attention_common.cuh"
#include "tensor_core.cuh"

constexpr int kQueryWarps = kTileQueries / 16;
constexpr int kTileKeys = kKeyWarps * kWarpKeys;

constexpr int kLaneKeys = kWarpKeys / 4;
constexpr int kChunkWidth = 16 / sizeof(Element);

/// Which key lies in a row of a tile. The order gives each lane the scores of kLaneKeys
/// neighbouring keys, so that it can load their mask in packs.
INLINE int key_in_row(uint32 row) {
  return row / kWarpKeys * kWarpKeys + row % 8 / 2 * kLaneKeys + row % kWarpKeys / 8 * 2 + row % 2;
}

/// As copy_chunk. A cache of another type passes through registers.
template <class T>
INLINE void bring_chunk(uint32 target, const Row<T>& row, int chunk, bool valid) {
  if constexpr (kSame<T, Element>) {
    copy_chunk(target, row.elements + chunk * kChunkWidth, valid);
  } else if constexpr (kSame<Element, float>) {
    const Pack<T, 4> part = valid ? load_pack<4>(row.elements + chunk * 4) : Pack<T, 4>{};
    const auto word = [&](int i) { return encode<float>(valid ? part[i] * row.scale : 0); };
    store_chunk(target, {word(0), word(1), word(2), word(3)});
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
  static constexpr int kBytes = kPadded * sizeof(Element) + 16;

  template <int kCount, bool kAreKeys, class RowAt>
  static INLINE void load(uint32 target, RowAt row_at, index_t first, index_t limit) {
    constexpr uint32 kChunks = kPadded / kChunkWidth;
    UNROLL for (int start = 0; start < kCount * kChunks; start += kThreads) {
      const int row = (start + threadIdx.x) / kChunks;
      const int chunk = (start + threadIdx.x) % kChunks;
      const index_t position = first + (kAreKeys ? key_in_row(row) : row);
      if (kCount * kChunks % kThreads == 0 || row < kCount) {
        bring_chunk(target + row * kBytes + chunk * 16, row_at(position), chunk,
                    position < limit && chunk * kChunkWidth < kSize);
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

/// Loads the fragments of the warp's queries, for the two chunks of each row from `chunk`.
INLINE void load_queries(uint32 (&parts)[4], uint32 queries, int chunk) {
  const int lane = threadIdx.x % 32;
  load_matrices(parts, queries + lane % 16 * KeyRows::kBytes + (chunk + lane / 16) * 16);
}

/// The same for 16 keys. The first two parts are of the first 8.
INLINE void load_keys(uint32 (&parts)[4], uint32 keys, int first_key, int chunk) {
  const int lane = threadIdx.x % 32;
  const int row = first_key + lane / 16 * 8 + lane % 8;
  load_matrices(parts, keys + row * KeyRows::kBytes + (chunk + lane / 8 % 2) * 16);
}

// Each defines multiply_keys, multiply_values and stage_sums.
#if SPLITS_OPERANDS
#include "attention_split.cuh"
#else
#include "attention_half.cuh"
#endif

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
    float total = -0.0f;
    UNROLL for (int i = half * 2; i < half * 2 + 2; ++i) {
      UNROLL for (auto& part : scores) {
        part[i] = quick_exp2((part[i] - offset) * kLog2E);
        total += part[i];
      }
      UNROLL for (auto& part : progress.sums) {
        part[i] *= decay;
      }
    }
    progress.totals[half] = fmaf(progress.totals[half], decay, total);
  }
}

INLINE float* staged_row(int key_warp, int query) {
  return reinterpret_cast<float*>(shared_memory) + (key_warp * kTileQueries + query) * kStagedPitch;
}

INLINE void stage(const Progress& progress, int key_warp, int first_query) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int half = 0; half < 2; ++half) {
    float* row = staged_row(key_warp, first_query + half * 8 + lane / 4);
    stage_sums(row, progress, half);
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

    if (work.first_query + warp_query >= work.query_count(arguments)) {
      continue;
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
