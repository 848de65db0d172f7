#pragma once

// A block's share of the long spans of a PagedAttention. See attention_common.cuh.

#include "pages.cuh"

struct Assignment : QueryTile<kTileQueries> {
  static constexpr index_t batch = 0;
  index_t head;

  INLINE explicit Assignment(const Arguments& arguments)
      : QueryTile(arguments, tile_of_block()), head(head_of_block()) {}

  INLINE index_t query_count(const Arguments&) const { return count; }
  INLINE index_t row_of(const Arguments&, index_t query) const { return first_token + query; }

  INLINE Row<Element> query(const Arguments& arguments, index_t position) const {
    return query_at(arguments, first_token + position, head);
  }

  /// A position beyond the span has no page, and its row is not read.
  INLINE index_t pool_row(const Arguments& arguments, index_t position) const {
    return Span::row_of(head / kHeadsPerGroup, lesser(position, first_position + count - 1));
  }
  INLINE Row<Stored> key(const Arguments& arguments, index_t position) const {
    return key_at(arguments, pool_row(arguments, position));
  }
  INLINE Row<Stored> value(const Arguments& arguments, index_t position) const {
    return value_at(arguments, pool_row(arguments, position));
  }

  INLINE KeyRange range_of(const Arguments&, index_t query) const {
    query = lesser(query, count - 1);
    return {first_key(query), first_position + query + 1};
  }
};

INLINE Assignment await_assignment(const Arguments& arguments) {
  await_inputs();
  return Assignment(arguments);
}
