#pragma once

// Elementwise steps that go on from a kernel's result. FOLLOWERS lists them. Each takes a group of
// columns, and may need its partner, the group that lies kPartnerDistance columns away.

#include "team.cuh"

/// A kernel takes its columns in the order of slots, in which each run of kUnit lies next to its
/// partner.
template <count_t kUnit>
INLINE constexpr index_t column_of_slot(count_t slot) {
  constexpr count_t kUnits = kPartnerDistance / kUnit;
  if constexpr (kUnits <= 1) {
    return slot;
  } else {
    const count_t pair = slot / kUnit / 2;
    return ((pair / kUnits * 2 + slot / kUnit % 2) * kUnits + pair % kUnits) * kUnit + slot % kUnit;
  }
}

/// It has kOwnGroups of each row, from kFirst on.
template <class Code, index_t kFirst, count_t kOwnGroups>
struct Follower {
  Code code;

  template <class Action>
  INLINE void at(index_t group, Action action) {
    if (const count_t own = group - kFirst; own < kOwnGroups) {
      action(code, own);
    }
  }
};

/// It has the phases of a body. The values are those of the group, and then of its partner.
template <class... Each>
struct AllFollowers : Each... {
  INLINE void prefetch(const Arguments& arguments, index_t row, index_t group) {
    (Each::at(group, [&](auto& code, index_t own) { code.prefetch(arguments, row, own); }), ...);
  }

  INLINE void fetch(const Arguments& arguments, index_t row, index_t group) {
    (Each::at(group, [&](auto& code, index_t own) { code.fetch(arguments, row, own); }), ...);
  }

  template <class Values>
  INLINE void finish(const Arguments& arguments, index_t row, index_t group, Values& values) {
    (Each::at(group, [&](auto& code, index_t own) { code.finish(arguments, row, own, values); }),
     ...);
  }
};

using Followers = AllFollowers<FOLLOWERS>;

/// Fills the second half of the values from the lane so far away. The whole warp must call it.
template <index_t kDistance = kPartnerDistance, class Number, int kCount>
INLINE void meet_partner(Number (&values)[kCount], int lanes) {
  if constexpr (kDistance > 0) {
    UNROLL for (int i = 0; i < kCount / 2; ++i) {
      values[kCount / 2 + i] = shuffle(values[i], threadIdx.x ^ lanes);
    }
  }
}
