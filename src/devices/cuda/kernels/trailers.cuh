#pragma once

// Norms that need the columns of several blocks. The block that ends last runs them from the L2
// cache, which is sooner than a further kernel could. TRAILERS lists their passes.

#include "team.cuh"

template <class Row, int kTurn>
struct Pass {
  Row row;

  INLINE explicit Pass(const Arguments& arguments) : row(arguments, kTurn) {}
};

template <class... Each>
struct AllTrailers : Each... {
  INLINE explicit AllTrailers(const Arguments& arguments) : Each(arguments)... {}

  INLINE void prefetch() { (Each::row.prefetch(), ...); }

  /// Every thread of every block must call it, after its last store.
  INLINE void finish(const Arguments& arguments) {
    if (arrives_last(arguments.counters, gridDim.x)) {
      (Each::row.fetch(), ...);
      (Each::row.finish(), ...);
    }
  }
};

using Trailers = AllTrailers<TRAILERS>;
