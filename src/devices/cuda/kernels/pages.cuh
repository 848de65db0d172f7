#pragma once

// The operands of a PagedAttention. Keys and values are of the type Stored.

#include "scores.cuh"

struct Span {
  index_t first_token;
  index_t count;
  index_t first_position;
  const int64* pages;

  INLINE Span(const Arguments& arguments, index_t number)
      : first_token(arguments.spans[number * 3]),
        count(arguments.spans[number * 3 + 1]),
        first_position(arguments.spans[number * 3 + 2]),
        pages(arguments.table + number * kTableWidth) {}

  /// The first key that a query of the span sees.
  INLINE index_t first_key(index_t query) const {
    const int64 position = first_position + query;
    return kWindow > 0 && position >= kWindow ? position - kWindow + 1 : 0;
  }

  /// Among all the rows of a pool.
  INLINE index_t row_of(index_t group, count_t position) const {
    const index_t page = pages[position / kPageSize];
    return (page * kKeyHeads + group) * kPageSize + position % kPageSize;
  }
};

INLINE Row<Element> query_at(const Arguments& arguments, index_t token, index_t head) {
  return {arguments.queries + (token * kTokenPitch + head * kHeadPitch)};
}

INLINE Row<Stored> key_at(const Arguments& arguments, index_t row) {
#if HAS_SCALES
  return {arguments.keys + row * kKeySize, arguments.key_scales[row]};
#else
  return {arguments.keys + row * kKeySize};
#endif
}

INLINE Row<Stored> value_at(const Arguments& arguments, index_t row) {
#if HAS_SCALES
  return {arguments.values + row * kValueSize, arguments.value_scales[row]};
#else
  return {arguments.values + row * kValueSize};
#endif
}

/// Up to kTile queries of a span that has more than kShortSpan.
///
/// The tiles of span s are numbered from first_token / kTile + s on, which leaves room for all of
/// them and needs no running sum. Some numbers are left over.
template <int kTile>
struct QueryTile : Span {
  index_t first_query;

  /// The whole warp must call it.
  static INLINE index_t find_span(const Arguments& arguments, index_t tile) {
    int begun = 0;
    for (index_t span = threadIdx.x % 32; span < kSpans; span += 32) {
      begun += count_t(arguments.spans[span * 3]) / kTile + span <= tile;
    }
    return __reduce_add_sync(0xffffffff, begun) - 1;
  }

  INLINE QueryTile(const Arguments& arguments, index_t tile, index_t span)
      : Span(arguments, span), first_query((tile - span - count_t(first_token) / kTile) * kTile) {
    count = count > kShortSpan ? count : 0;
  }

  INLINE QueryTile(const Arguments& arguments, index_t tile)
      : QueryTile(arguments, tile, find_span(arguments, tile)) {}

  INLINE bool exists() const { return first_query < count; }
};

/// The later tiles of a span take longer, so they start first. The heads of a group are
/// neighbours, so that they find each other's keys in the L2 cache.
INLINE index_t tile_of_block(uint32 splits = 1) {
  return (gridDim.x - 1 - blockIdx.x) / splits / uint32(kHeads);
}

INLINE index_t head_of_block(uint32 splits = 1) {
  return blockIdx.x / splits % uint32(kHeads);
}
