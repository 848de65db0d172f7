#pragma once

// A block's share of an Attention or CachedAttention. See attention_common.cuh.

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

  INLINE bool exists() const { return true; }
  INLINE index_t query_count(const Arguments& arguments) const { return kQueries; }
  /// In the body's grid.
  INLINE index_t row_of(const Arguments& arguments, index_t query) const {
    return batch * kQueries + query;
  }

  template <class Pitch>
  INLINE Row<Element> row(const Arguments& arguments, const Element* operand, index_t own_head,
                          index_t position) const {
    const Element* start =
        operand + (batch * Pitch::batch(arguments) + own_head * Pitch::head(arguments));
    return {start + position * Pitch::position(arguments)};
  }

  INLINE Row<Element> query(const Arguments& arguments, index_t position) const {
    return row<QueryPitch>(arguments, arguments.queries, head, position);
  }
  INLINE Row<Element> key(const Arguments& arguments, index_t position) const {
    return row<KeyPitch>(arguments, arguments.keys, head / kHeadsPerGroup, position);
  }
  INLINE Row<Element> value(const Arguments& arguments, index_t position) const {
    return row<ValuePitch>(arguments, arguments.values, head / kHeadsPerGroup, position);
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
};

/// An assignment needs no memory, so a block finds it while the kernel before it still runs.
INLINE Assignment await_assignment(const Arguments& arguments) {
  const Assignment work(arguments, blockIdx.x);
  await_inputs();
  return work;
}
