// Attention for one query at a time, in float32 arithmetic. Up to kSplits blocks divide the keys
// that the query sees. In a block, a team of kTeam lanes takes a key, and each of them 8 of its
// elements.

#include "attention_common.cuh"
#include "partials.cuh"

constexpr int kLaneSize = 8;
constexpr int kTeams = kThreads / kTeam;
constexpr int kWarps = kThreads / 32;
/// So many keys of a team are loaded together.
constexpr int kPasses = 8 / sizeof(Element);
using Part = Pack<Element, kLaneSize>;

/// Zeros, unless the row exists and reaches this lane's elements.
template <int kSize>
INLINE Part load_part(const Element* row, bool exists) {
  const int first = threadIdx.x % kTeam * kLaneSize;
  return exists && first < kSize ? load_pack<kLaneSize>(row + first) : Part{};
}

/// One block's keys, and how many blocks have any.
struct Share : KeyRange {
  int splits;
};

INLINE Share share_of(const KeyRange& range, int split) {
  // Merging takes as long as a second step.
  constexpr count_t kStep = kPasses * kTeams;
  const count_t count = op::maximum<index_t>(range.limit - range.first, 0);
  const count_t steps = (count + kStep - 1) / kStep;
  const int splits = steps <= 2 ? 1 : lesser<count_t>(steps, kSplits);
  const index_t each = (count + splits - 1) / splits;
  const index_t first = range.first + split * each;
  return {{first, lesser(first + each, range.limit)}, splits};
}

template <class Pitch, int kSize>
INLINE void prefetch_rows(const Arguments& arguments, const Element* rows, const KeyRange& share) {
  constexpr int kLineSize = 128 / sizeof(Element);
  const index_t key = share.first + threadIdx.x;
  if (key < share.limit) {
    UNROLL for (int first = 0; first < kSize; first += kLineSize) {
      prefetch_to_l2(rows + (key * Pitch::position(arguments) + first));
    }
  }
}

/// This lane's columns of what its warp's keys give.
INLINE Partial<kLaneSize> attend(const Arguments& arguments, const Assignment& work,
                                 const KeyRange& share) {
  const Part query = load_part<kKeySize>(work.query(arguments, work.first_query).elements, true);
  Partial<kLaneSize> own = {{}, negative_infinity(), 0};
  NO_UNROLL for (index_t first = share.first; first < share.limit; first += kPasses * kTeams) {
    const auto key_of = [&](int pass) -> index_t {
      return first + pass * kTeams + threadIdx.x / kTeam;
    };
    Part keys[kPasses];
    Part values[kPasses];
    Bias biases[kPasses];
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const index_t key = key_of(pass);
      const bool exists = key < share.limit;
      keys[pass] = load_part<kKeySize>(work.key(arguments, key).elements, exists);
      values[pass] = load_part<kValueSize>(work.value(arguments, key).elements, exists);
      biases[pass].fetch(arguments, work, work.first_query, key);
    }

    float scores[kPasses];
    float peak = own.peak;
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      float product = 0;
      UNROLL for (int i = 0; i < kLaneSize; ++i) {
        product = fmaf(query[i], keys[pass][i], product);
      }
      scores[pass] = score_of(sum_team<kTeam>(product), biases[pass].get(arguments, 0),
                              key_of(pass) >= share.limit);
      peak = larger(peak, scores[pass]);
    }
    peak = combine_team<32 / kTeam, kTeam>(peak, larger);

    const float decay = weight_of(own.peak, peak);
    own.peak = peak;
    own.total *= decay;
    UNROLL for (float& sum : own.sums) {
      sum *= decay;
    }
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const float weight = weight_of(scores[pass], peak);
      own.total += weight;
      UNROLL for (int i = 0; i < kLaneSize; ++i) {
        own.sums[i] = fmaf(weight, values[pass][i], own.sums[i]);
      }
    }
  }
  own.total = sum_team<32 / kTeam, kTeam>(own.total);
  UNROLL for (float& sum : own.sums) {
    sum = sum_team<32 / kTeam, kTeam>(sum);
  }
  return own;
}

/// The last block to get here merges the results of all. Tells whether that is this one.
INLINE bool merge_splits(const Arguments& arguments, int split, int splits, Partial<1>& result) {
  const bool has_column = threadIdx.x < kValueSize;
  const uint32 query = blockIdx.x % (gridDim.x / kSplits);
  auto* partials = reinterpret_cast<Partial<kValueSize>*>(arguments.workspace) + query * kSplits;
  if (has_column) {
    put(partials[split], threadIdx.x, result);
  }
  const bool is_last = arrives_last(arguments.counters + query, splits);
  if (is_last && has_column) {
    result = merge<kSplits>(partials, splits, threadIdx.x);
  }
  return is_last;
}

INLINE void run(const Arguments& arguments) {
  __shared__ Partial<kValueSize> of_warps[kWarps];
  const Assignment work(arguments, blockIdx.x % (gridDim.x / kSplits));
  const int split = blockIdx.x / (gridDim.x / kSplits);
  const index_t row = work.batch * kQueries + work.first_query;
  const int column = lesser<int>(threadIdx.x, kValueSize - 1);
  Body body;

  if constexpr (kNextMayStartEarly) {
    let_next_kernel_start();
  }
  body.prefetch(arguments, row, work.head * kValueSize + column);
  Share share;
  if constexpr (kRangeIsSettled) {
    share = share_of(work.range_of(arguments, work.first_query), split);
    prefetch_rows<KeyPitch, kKeySize>(arguments, work.key(arguments, 0).elements, share);
    prefetch_rows<ValuePitch, kValueSize>(arguments, work.value(arguments, 0).elements, share);
  }

  await_inputs();
  if constexpr (!kRangeIsSettled) {
    share = share_of(work.range_of(arguments, work.first_query), split);
  }
  if (split >= share.splits) {
    return;
  }
  body.fetch(arguments, row, work.head * kValueSize + column);
  const Partial<kLaneSize> own = attend(arguments, work, share);
  if (const int first_column = threadIdx.x % 32 * kLaneSize; first_column < kValueSize) {
    put(of_warps[threadIdx.x / 32], first_column, own);
  }
  __syncthreads();
  Partial<1> result = {};
  if (threadIdx.x < kValueSize) {
    result = merge<kWarps>(of_warps, kWarps, column);
  }
  const bool has_all = share.splits == 1 || merge_splits(arguments, split, share.splits, result);
  if (has_all && threadIdx.x < kValueSize) {
    result.sums[0] *= normalizer(result.total);
    body.finish(arguments, row, work.head * kValueSize + column, result.sums);
  }
}
