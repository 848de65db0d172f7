#pragma once

// What the attention kernels share. QueryPitch, KeyPitch and ValuePitch hold the operands'
// strides. Mask gives what is added to a score, with a row for each (batch, head, query).

#include "scores.cuh"
#include "team.cuh"

/// The keys from `first` up to `limit`.
struct KeyRange {
  index_t first;
  index_t limit;

  INLINE bool excludes(index_t key) const {
    return ((kHasRaggedKeys || kCausal || HAS_POSITIONS) && key >= limit) ||
           (kWindow > 0 && key < first);
  }
};

// An Assignment is the kTileQueries queries of one head that a block takes.
#if IS_PAGED
#include "attention_paged.cuh"
#else
#include "attention_dense.cuh"
#endif

/// What any query of the block may see. The whole warp must call it.
INLINE KeyRange whole_range(const Arguments& arguments, const Assignment& work) {
  if constexpr (!HAS_POSITIONS) {
    return work.range_of(arguments, work.first_query + kTileQueries - 1);
  }
  const auto join = [](KeyRange a, KeyRange b) {
    return KeyRange{lesser(a.first, b.first), op::maximum(a.limit, b.limit)};
  };
  KeyRange whole{kKeys, 0};
  UNROLL for (int query = 0; query < kTileQueries; query += 32) {
    const int own = (query + threadIdx.x % 32) % kTileQueries;
    whole = join(whole, work.range_of(arguments, work.first_query + own));
  }
  whole = combine_team<32>(whole, join);
  return {kWindow > 0 ? whole.first : 0, whole.limit};
}

/// What the mask adds to the scores of one query and kMaskWidth keys. Loading it is a step apart,
/// so that the latency can be hidden.
struct Bias {
  Mask mask;
  index_t row;
  index_t group;

  INLINE void fetch(const Arguments& arguments, const Assignment& work, index_t query,
                    index_t key) {
    row = (work.batch * kHeads + work.head) * kQueries + lesser<index_t>(query, kQueries - 1);
    group = lesser<count_t>(key, kKeys - 1) / kMaskWidth;
    mask.prefetch(arguments, row, group);
    mask.fetch(arguments, row, group);
  }

  INLINE float get(const Arguments& arguments, int lane) const {
    Choose<kMaskIsBool, bool, float> entries[kMaskWidth];
    mask.finish(arguments, row, group, entries);
    if constexpr (kMaskIsBool) {
      return entries[lane] ? 0 : negative_infinity();
    } else {
      return entries[lane];
    }
  }
};
