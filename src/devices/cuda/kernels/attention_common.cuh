#pragma once

// What both attention kernels share. QueryPitch, KeyPitch and ValuePitch hold the operands'
// strides. Mask gives what is added to a score, with a row for each (batch, head, query).

INLINE float negative_infinity() {
  return decode<float>(0xff800000);
}

/// The kTileQueries queries of one head that a block takes.
struct Assignment {
  index_t batch;
  index_t head;
  index_t first_query;

  INLINE Assignment() {
    constexpr uint32 kTiles = divide_up(kQueries, kTileQueries);
    first_query = blockIdx.x % kTiles * kTileQueries;
    head = blockIdx.x / kTiles % kHeads;
    batch = blockIdx.x / kTiles / kHeads;
  }

  template <class Pitch>
  INLINE const Element* start(const Element* operand, index_t own_head) const {
    return operand + (batch * Pitch::kBatch + own_head * Pitch::kHead);
  }

  INLINE const Element* queries(const Arguments& arguments) const {
    return start<QueryPitch>(arguments.queries, head);
  }
  INLINE const Element* keys(const Arguments& arguments) const {
    return start<KeyPitch>(arguments.keys, head / kHeadsPerGroup);
  }
  INLINE const Element* values(const Arguments& arguments) const {
    return start<ValuePitch>(arguments.values, head / kHeadsPerGroup);
  }

  /// No query of the block sees this key or a later one.
  INLINE index_t key_limit() const {
    return kCausal ? lesser<index_t>(first_query + kTileQueries, kKeys) : kKeys;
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

INLINE float score_of(float product, float bias, index_t query, index_t key) {
  const bool hidden = (kHasRaggedKeys && key >= kKeys) || (kCausal && key > query);
  return hidden ? negative_infinity() : fmaf(product, float(kScale), bias);
}

/// What to subtract from scores whose largest is `peak`, so that hidden keys weigh 0 and not NaN.
INLINE float offset_for(float peak) {
  return peak == negative_infinity() ? 0 : peak;
}

INLINE float normalizer(float total) {
  return kZeroMaskedRows && total == 0 ? 0 : 1 / total;
}
