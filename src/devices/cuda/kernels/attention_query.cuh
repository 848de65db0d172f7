// Attention for one query at a time, in float32 arithmetic. kSplits blocks divide the keys that the
// query sees. In a block, a team of kTeam lanes takes a key, and each of them 8 of its elements.

#include "attention_common.cuh"
#include "shared_memory.cuh"

constexpr int kLaneSize = 8;
constexpr int kTeams = kThreads / kTeam;
constexpr int kWarps = kThreads / 32;
/// So many keys of a team are loaded together.
constexpr int kPasses = 8 / sizeof(Element);
using Part = Pack<Element, kLaneSize>;

/// What some of the keys give, with their weights taken relative to the largest score.
template <int kColumns>
struct alignas(16) Partial {
  float sums[kColumns];
  float peak;
  float total;
};

INLINE float weight_of(float score, float peak) {
  const float exponent = score - offset_for(peak);
  return kIsHalf<Element> ? quick_exp2(exponent * kLog2E) : expf(exponent);
}

INLINE float larger(float a, float b) {
  return fmaxf(a, b);
}

/// Zeros, unless the row exists and reaches this lane's elements.
template <int kSize>
INLINE Part load_part(const Element* row, bool exists) {
  const int first = threadIdx.x % kTeam * kLaneSize;
  return exists && first < kSize ? load_pack<kLaneSize>(row + first) : Part{};
}

INLINE KeyRange share_of(const KeyRange& range, int split) {
  const index_t each = (op::maximum<index_t>(range.limit - range.first, 0) + kSplits - 1) / kSplits;
  const index_t first = range.first + split * each;
  return {first, lesser(first + each, range.limit)};
}

template <class Pitch, int kSize>
INLINE void prefetch_rows(const Element* rows, const KeyRange& share) {
  constexpr int kLineSize = 128 / sizeof(Element);
  const index_t key = share.first + threadIdx.x;
  if (key < share.limit) {
    UNROLL for (int first = 0; first < kSize; first += kLineSize) {
      prefetch_to_l2(rows + (key * Pitch::kPosition + first));
    }
  }
}

/// This lane's columns of what its warp's keys give.
INLINE Partial<kLaneSize> attend(const Arguments& arguments, const Assignment& work,
                                 const KeyRange& share) {
  const Part query =
      load_part<kKeySize>(work.queries(arguments) + work.first_query * QueryPitch::kPosition, true);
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
      keys[pass] = load_part<kKeySize>(work.keys(arguments) + key * KeyPitch::kPosition, exists);
      values[pass] =
          load_part<kValueSize>(work.values(arguments) + key * ValuePitch::kPosition, exists);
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

template <int kColumns>
INLINE void put(Partial<kValueSize>& whole, int first_column, const Partial<kColumns>& part) {
  store_pack(whole.sums + first_column, part.sums);
  if (first_column == 0) {
    whole.peak = part.peak;
    whole.total = part.total;
  }
}

template <int kCount>
INLINE Partial<1> merge(const Partial<kValueSize>* partials, int column) {
  Partial<1> merged = {{}, negative_infinity(), 0};
  UNROLL for (int i = 0; i < kCount; ++i) {
    merged.peak = larger(merged.peak, partials[i].peak);
  }
  UNROLL for (int i = 0; i < kCount; ++i) {
    const float weight = weight_of(partials[i].peak, merged.peak);
    merged.total = fmaf(weight, partials[i].total, merged.total);
    merged.sums[0] = fmaf(weight, partials[i].sums[column], merged.sums[0]);
  }
  return merged;
}

/// Brings the splits' results together, and tells whether this block is the one that has them.
INLINE bool merge_splits(const Arguments& arguments, int split, Partial<1>& result) {
  const bool has_column = threadIdx.x < kValueSize;
#if USES_CLUSTER
  __shared__ Partial<kValueSize> partials[kSplits];
  Partial<kValueSize>* target;
  asm("mapa.u64 %0, %1, 0;" : "=l"(target) : "l"(&partials[split]));
  if (has_column) {
    put(*target, threadIdx.x, result);
  }
  arrive_in_cluster();
  await_cluster();
  const bool has_all = split == 0;
#else
  auto* partials = reinterpret_cast<Partial<kValueSize>*>(arguments.workspace) + blockIdx.x - split;
  if (has_column) {
    put(partials[split], threadIdx.x, result);
  }
  const bool has_all = arrives_last(arguments.counters + blockIdx.x / kSplits, kSplits);
#endif
  if (has_all && has_column) {
    result = merge<kSplits>(partials, threadIdx.x);
  }
  return has_all;
}

INLINE void run(const Arguments& arguments) {
  __shared__ Partial<kValueSize> of_warps[kWarps];
  const Assignment work(blockIdx.x / kSplits);
  const int split = blockIdx.x % kSplits;
  const index_t row = work.batch * kQueries + work.first_query;
  const int column = lesser<int>(threadIdx.x, kValueSize - 1);
  Body body;

  // A block's shared memory can be written only once the block is known to run.
  if constexpr (USES_CLUSTER) {
    arrive_in_cluster();
  }
  body.prefetch(arguments, row, work.head * kValueSize + column);
  KeyRange share;
  if constexpr (kRangeIsSettled) {
    share = share_of(work.range_of(arguments, work.first_query), split);
    prefetch_rows<KeyPitch, kKeySize>(work.keys(arguments), share);
    prefetch_rows<ValuePitch, kValueSize>(work.values(arguments), share);
  }
  if constexpr (USES_CLUSTER) {
    await_cluster();
  }

  await_inputs();
  if constexpr (!kRangeIsSettled) {
    share = share_of(work.range_of(arguments, work.first_query), split);
  }
  body.fetch(arguments, row, work.head * kValueSize + column);
  const Partial<kLaneSize> own = attend(arguments, work, share);
  if (const int first_column = threadIdx.x % 32 * kLaneSize; first_column < kValueSize) {
    put(of_warps[threadIdx.x / 32], first_column, own);
  }
  __syncthreads();
  Partial<1> result = {};
  if (threadIdx.x < kValueSize) {
    result = merge<kWarps>(of_warps, column);
  }
  const bool has_all = kSplits == 1 || merge_splits(arguments, split, result);
  if (has_all && threadIdx.x < kValueSize) {
    result.sums[0] *= normalizer(result.total);
    body.finish(arguments, row, work.head * kValueSize + column, result.sums);
  }
}
