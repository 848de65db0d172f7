#pragma once

// What the attention kernels share. QueryPitch, KeyPitch and ValuePitch hold the operands'
// strides. Mask gives what is added to a score, with a row for each (batch, head, query).

#include "team.cuh"

INLINE float negative_infinity() {
  return decode<float>(0xff800000);
}

/// The keys from `first` up to `limit`.
struct KeyRange {
  index_t first;
  index_t limit;

  INLINE bool excludes(index_t key) const {
    return ((kHasRaggedKeys || kCausal || HAS_POSITIONS) && key >= limit) ||
           (kWindow > 0 && key < first);
  }
};

/// The kTileQueries queries of one head that a block takes.
struct Assignment {
  index_t batch;
  index_t head;
  index_t first_query;

  INLINE Assignment(const Arguments& arguments, uint32 number) {
    const uint32 tiles = divide_up(kQueries, kTileQueries);
    first_query = number % tiles * kTileQueries;
    head = number / tiles % kHeads;
    batch = number / tiles / kHeads;
  }

  template <class Pitch>
  INLINE const Element* start(const Arguments& arguments, const Element* operand,
                              index_t own_head) const {
    return operand + (batch * Pitch::batch(arguments) + own_head * Pitch::head(arguments));
  }

  INLINE const Element* queries(const Arguments& arguments) const {
    return start<QueryPitch>(arguments, arguments.queries, head);
  }
  INLINE const Element* keys(const Arguments& arguments) const {
    return start<KeyPitch>(arguments, arguments.keys, head / kHeadsPerGroup);
  }
  INLINE const Element* values(const Arguments& arguments) const {
    return start<ValuePitch>(arguments, arguments.values, head / kHeadsPerGroup);
  }

  /// What a query may see, if the mask allows it.
  INLINE KeyRange range_of(const Arguments& arguments, index_t query) const {
#if HAS_POSITIONS
    const index_t offset =
        batch * kPositionBatchPitch + lesser<index_t>(query, kQueries - 1) * kPositionQueryPitch;
    int64 position;
    asm volatile("ld.global.cg.s64 %0, [%1];"
                 : "=l"(position)
                 : "l"(arguments.positions + offset)
                 : "memory");
    const int64 first = kWindow > 0 && position >= kWindow ? position - kWindow + 1 : 0;
    return {index_t(lesser<int64>(first, kKeys)),
            index_t(op::clip<int64>(position, -1, kKeys - 1) + 1)};
#else
    return {0, kCausal ? lesser<index_t>(query + 1, kKeys) : kKeys};
#endif
  }

  /// What any query of the block may see. The whole warp must call it.
  INLINE KeyRange whole_range(const Arguments& arguments) const {
    if constexpr (!HAS_POSITIONS) {
      return range_of(arguments, first_query + kTileQueries - 1);
    }
    const auto join = [](KeyRange a, KeyRange b) {
      return KeyRange{lesser(a.first, b.first), op::maximum(a.limit, b.limit)};
    };
    KeyRange whole{kKeys, 0};
    UNROLL for (int query = 0; query < kTileQueries; query += 32) {
      const int own = (query + threadIdx.x % 32) % kTileQueries;
      whole = join(whole, range_of(arguments, first_query + own));
    }
    whole = combine_team<32>(whole, join);
    return {kWindow > 0 ? whole.first : 0, whole.limit};
  }
};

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

INLINE float score_of(float product, float bias, bool hidden) {
  return hidden ? negative_infinity() : fmaf(product, float(kScale), bias);
}

/// What to subtract from scores whose largest is `peak`, so that hidden keys weigh 0 and not NaN.
INLINE float offset_for(float peak) {
  return peak == negative_infinity() ? 0 : peak;
}

INLINE float normalizer(float total) {
  return kZeroMaskedRows && total == 0 ? 0 : 1 / total;
}
