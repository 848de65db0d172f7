#pragma once

// The experts of a GatherMatmul. A pair is a row with one of its kChoices experts, and so a row of
// the result.

INLINE int expert_of(const Arguments& arguments, index_t pair) {
  return op::clip<int64>(arguments.experts[pair], 0, kExperts - 1);
}

#if IS_SORTED

/// Where each expert's pairs start in the order, and then where the last ones end.
INLINE int64* expert_starts(const Arguments& arguments) {
  return reinterpret_cast<int64*>(arguments.workspace);
}

/// The pairs, sorted by expert.
INLINE int64* pair_order(const Arguments& arguments) {
  return expert_starts(arguments) + (kExperts + 1);
}

#endif
