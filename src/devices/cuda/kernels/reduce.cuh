// Reduces the middle axis of [kOuter, kLength, kInner]. A slot is a group of results, and a team of
// kTeam threads, kSpacing apart, takes each. A long axis is shared among kSplits blocks, of which
// the last to end combines what the others left in the workspace.

#include "team.cuh"

constexpr int kResults = kAlongRows ? 1 : kWidth;

struct Partials {
  Number values[kResults];
  index_t positions[kFindsPosition ? kResults : 1];

  INLINE void clear(index_t length) {
    UNROLL for (Number& value : values) {
      value = identity();
    }
    UNROLL for (index_t& position : positions) {
      position = length;
    }
  }

  INLINE void add(int result, Number value, index_t position) {
    Number& best = values[result];
    if constexpr (kFindsPosition) {
      const bool ties = value == best || (value != value && best != best);
      const bool wins = best == best && combine(best, value) != best;
      if (ties ? position < positions[result] : wins) {
        best = value;
        positions[result] = position;
      }
    } else {
      best = combine(best, value);
    }
  }
};

INLINE Partials merge(Partials total, const Partials& other) {
  UNROLL for (int result = 0; result < kResults; ++result) {
    total.add(result, other.values[result], other.positions[kFindsPosition ? result : 0]);
  }
  return total;
}

INLINE Partials merge_team(const Partials& own) {
  return combine_team<kTeam, kSpacing>(own, [](auto a, auto b) { return merge(a, b); });
}

INLINE void run(const Arguments& arguments) {
  const index_t slots_per_outer = kInner / kResults;
  const index_t slots = kOuter * slots_per_outer;
  const index_t steps = kAlongRows ? kLength / kWidth : kLength;
  const count_t tile = blockIdx.x / kSplits;
  const int split = blockIdx.x % kSplits;
  const int member = threadIdx.x / kSpacing % kTeam;
  const count_t own_slot = tile * (kThreads / kTeam) + threadIdx.x / (kSpacing * kTeam) * kSpacing +
                           threadIdx.x % kSpacing;
  const count_t slot = lesser<count_t>(own_slot, slots - 1);
  const index_t outer = slot / slots_per_outer;
  const index_t group = slot % slots_per_outer;
  const bool stores = member == 0 && own_slot < slots;

  await_inputs();
  Partials total;
  total.clear(kLength);
#pragma unroll 4
  for (index_t step = split * kTeam + member; step < steps; step += kSplits * kTeam) {
    Number values[kWidth];
    evaluate<Prologue>(arguments, kAlongRows ? outer : outer * kLength + step,
                       kAlongRows ? step : group, values);
    UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      total.add(lane % kResults, values[lane], kAlongRows ? step * kWidth + lane : step);
    }
  }
  total = merge_team(total);

  if (kSplits > 1) {
    Partials* shared = reinterpret_cast<Partials*>(arguments.workspace) + slot * kSplits;
    if (stores) {
      shared[split] = total;
    }
    if (!arrives_last(arguments.counters + tile, kSplits)) {
      return;
    }
    total.clear(kLength);
    for (int other = member; other < kSplits; other += kTeam) {
      total = merge(total, shared[other]);
    }
    total = merge_team(total);
  }

  if (stores) {
    Choose<kFindsPosition, int64, Number> results[kResults];
    UNROLL for (int result = 0; result < kResults; ++result) {
      if constexpr (kFindsPosition) {
        results[result] = total.positions[result];
      } else {
        results[result] = total.values[result];
      }
    }
    evaluate<Body>(arguments, kAlongRows ? 0 : outer, kAlongRows ? outer : group, results);
  }
}
