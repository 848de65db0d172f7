#pragma once

// The rows that a block of a GEMM takes: those at the places from `first` on, below the limit.

#if IS_GATHERED

#include "expert_weights.cuh"

/// A grouped GEMM, whose places are those of the sorted pairs. The tiles of expert e are numbered
/// from its start / kTile + e on, which leaves room for all of them and needs no running sum.
template <int kTile>
struct TileRows {
  int expert;
  index_t first;
  index_t end;

  /// The whole block must call it.
  INLINE TileRows(const Arguments& arguments, index_t tile) {
    await_inputs();
    const int64* starts = expert_starts(arguments);
    int begun = 0;
    for (int each = threadIdx.x % 32; each < kExperts; each += 32) {
      begun += count_t(starts[each]) / kTile + each <= tile;
    }
    expert = __reduce_add_sync(0xffffffff, begun) - 1;
    const index_t start = starts[expert];
    first = start + (tile - expert - start / kTile) * kTile;
    end = starts[expert + 1];
  }

  INLINE bool exists() const { return first < end; }
  INLINE index_t limit(const Arguments&) const { return end; }
  INLINE Arguments select(const Arguments& arguments) const {
    return with_expert(arguments, expert);
  }
  INLINE index_t result(const Arguments& arguments, index_t place) const {
    return pair_order(arguments)[place];
  }
  INLINE index_t input(const Arguments& arguments, index_t place) const {
    return count_t(result(arguments, place)) / count_t(kChoices);
  }
};

#else

template <int kTile>
struct TileRows {
  index_t first;

  INLINE TileRows(const Arguments&, index_t tile) : first(tile * kTile) {}

  INLINE bool exists() const { return true; }
  INLINE index_t limit(const Arguments& arguments) const { return kRows; }
  INLINE const Arguments& select(const Arguments& arguments) const { return arguments; }
  INLINE index_t result(const Arguments&, index_t place) const { return place; }
  INLINE index_t input(const Arguments&, index_t place) const { return place; }
};

#endif
