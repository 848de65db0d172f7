#pragma once

#include "experts.cuh"

/// The arguments of a product with that one expert.
INLINE Arguments with_expert(Arguments arguments, int64 expert) {
  const int64 first = expert * kExpertColumns * kDepth;
#if IS_QUANTIZED
  arguments.codes += first * kBits / 8;
  arguments.scales += first / kGroupDepth;
#if HAS_ZEROS
  arguments.zeros += first / kGroupDepth;
#endif
#else
  arguments.weights += first;
#endif
  return arguments;
}
