// Attention in float32 arithmetic, for heads of any size and operands of any strides. A warp takes
// kWarpQueries queries and 32 keys at a time. A lane has one key while they are scored, and then
// some of the columns.

#include "attention_common.cuh"

constexpr int kWarpQueries = kTileQueries / (kThreads / 32);
constexpr int kLaneColumns = divide_up(kValueSize, 32);

template <class Pitch, int kSize, int kCount, int kRowPitch, class RowAt>
INLINE void load_rows(const Arguments& arguments, float (&rows)[kCount][kRowPitch], RowAt row_at,
                      index_t first, index_t limit) {
#pragma unroll 8
  for (uint32 item = threadIdx.x; item < kCount * kSize; item += kThreads) {
    const index_t position = first + item / kSize;
    const index_t offset = index_t(item % kSize) * Pitch::element(arguments);
    rows[item / kSize][item % kSize] = position < limit ? row_at(position)[offset] : 0;
  }
}

INLINE void run(const Arguments& arguments) {
  __shared__ float queries[kTileQueries][kKeySize];
  __shared__ float keys[32][kKeySize | 1];
  __shared__ float values[32][kLaneColumns * 32];
  const int lane = threadIdx.x % 32;
  const int warp_query = threadIdx.x / 32 * kWarpQueries;

  float peaks[kWarpQueries];
  float totals[kWarpQueries] = {};
  float sums[kWarpQueries][kLaneColumns] = {};
  UNROLL for (float& peak : peaks) {
    peak = negative_infinity();
  }

  const Assignment work = await_assignment(arguments);
  if (!work.exists()) {
    return;
  }
  load_rows<QueryPitch, kKeySize>(
      arguments, queries, [&](index_t at) { return work.query(arguments, at); }, work.first_query,
      work.query_count(arguments));
  const KeyRange whole = whole_range(arguments, work);
  const index_t limit = HAS_POSITIONS ? whole.limit : kKeys;
  KeyRange ranges[kWarpQueries];
  UNROLL for (int i = 0; i < kWarpQueries; ++i) {
    ranges[i] = work.range_of(arguments, work.first_query + warp_query + i);
  }
  NO_UNROLL for (index_t first_key = whole.first; first_key < whole.limit; first_key += 32) {
    load_rows<KeyPitch, kKeySize>(
        arguments, keys, [&](index_t at) { return work.key(arguments, at); }, first_key, limit);
    load_rows<ValuePitch, kValueSize>(
        arguments, values, [&](index_t at) { return work.value(arguments, at); }, first_key, limit);
    __syncthreads();

    float weights[kWarpQueries] = {};
#pragma unroll 8
    for (int depth = 0; depth < kKeySize; ++depth) {
      UNROLL for (int i = 0; i < kWarpQueries; ++i) {
        weights[i] = fmaf(queries[warp_query + i][depth], keys[lane][depth], weights[i]);
      }
    }
    UNROLL for (int i = 0; i < kWarpQueries; ++i) {
      const index_t query = work.first_query + warp_query + i;
      const index_t key = first_key + lane;
      Bias bias;
      bias.fetch(arguments, work, query, key);
      const float score = score_of(weights[i], bias.get(arguments, 0), ranges[i].excludes(key));
      const float peak = combine_team<32>(larger(peaks[i], score), larger);
      const float decay = expf(peaks[i] - offset_for(peak));
      peaks[i] = peak;
      weights[i] = expf(score - offset_for(peak));
      totals[i] = fmaf(totals[i], decay, weights[i]);
      UNROLL for (float& sum : sums[i]) {
        sum *= decay;
      }
    }
#pragma unroll 4
    for (int key = 0; key < 32; ++key) {
      UNROLL for (int i = 0; i < kWarpQueries; ++i) {
        const float weight = shuffle(weights[i], key);
        UNROLL for (int part = 0; part < kLaneColumns; ++part) {
          sums[i][part] = fmaf(weight, values[key][part * 32 + lane], sums[i][part]);
        }
      }
    }
    __syncthreads();
  }

  UNROLL for (int i = 0; i < kWarpQueries; ++i) {
    const index_t query = work.first_query + warp_query + i;
    const float total = sum_team<32>(totals[i]) + sink_weight(arguments, work.head, peaks[i]);
    UNROLL for (int part = 0; part < kLaneColumns; ++part) {
      const int column = part * 32 + lane;
      if (query < work.query_count(arguments) && column < kValueSize) {
        const float result[1] = {sums[i][part] * normalizer(total)};
        evaluate<Body>(arguments, work.row_of(arguments, query), work.head * kValueSize + column,
                       result);
      }
    }
  }
}
