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

  INLINE float bias(const Arguments& arguments, index_t query, index_t key) const {
    const index_t row = (batch * kHeads + head) * kQueries + lesser<index_t>(query, kQueries - 1);
    Choose<kMaskIsBool, bool, float> entry[1];
    evaluate<Mask>(arguments, row, lesser<index_t>(key, kKeys - 1), entry);
    if constexpr (kMaskIsBool) {
      return entry[0] ? 0 : negative_infinity();
    } else {
      return entry[0];
    }
  }
};

INLINE float score_of(float product, float bias, index_t query, index_t key) {
  const bool hidden = key >= kKeys || (kCausal && key > query);
  return hidden ? negative_infinity() : fmaf(product, float(kScale), bias);
}

/// What to subtract from scores whose largest is `peak`, so that hidden keys weigh 0 and not NaN.
INLINE float offset_for(float peak) {
  return peak == negative_infinity() ? 0 : peak;
}

INLINE float normalizer(float total) {
  return kZeroMaskedRows && total == 0 ? 0 : 1 / total;
}
