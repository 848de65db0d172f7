// Reduces the middle axis of [kOuter, kLength, kInner]. A slot is a group of results, and a team of
// kTeam threads, kSpacing apart, takes each. A long axis is shared among kSplits blocks, of which
// the last to end combines what the others left in the workspace.

#include "team.cuh"

constexpr bool kAlongRows = kInner == 1;
constexpr int kResults = kAlongRows ? 1 : kWidth;
constexpr index_t kSlotsPerOuter = kInner / kResults;
constexpr index_t kSlots = kOuter * kSlotsPerOuter;
constexpr index_t kSteps = kAlongRows ? kLength / kWidth : kLength;

struct Partials {
  Number values[kResults];
  index_t positions[kFindsPosition ? kResults : 1];

  INLINE void clear() {
    UNROLL for (Number& value : values) {
      value = identity();
    }
    UNROLL for (index_t& position : positions) {
      position = kLength;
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

/// Whether every other block of this tile has been here. The counter ends at zero again.
INLINE bool arrives_last(uint32* counter) {
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(counter, kSplits - 1) == kSplits - 1;
  const bool result = __syncthreads_or(last);
  __threadfence();
  return result;
}

INLINE void run(const Arguments& arguments) {
  const count_t tile = blockIdx.x / kSplits;
  const int split = blockIdx.x % kSplits;
  const int member = threadIdx.x / kSpacing % kTeam;
  const count_t own_slot = tile * (kThreads / kTeam) + threadIdx.x / (kSpacing * kTeam) * kSpacing +
                           threadIdx.x % kSpacing;
  const count_t slot = lesser<count_t>(own_slot, kSlots - 1);
  const index_t outer = slot / kSlotsPerOuter;
  const index_t group = slot % kSlotsPerOuter;
  const bool stores = member == 0 && own_slot < kSlots;

  await_inputs();
  Partials total;
  total.clear();
#pragma unroll 4
  for (index_t step = split * kTeam + member; step < kSteps; step += kSplits * kTeam) {
    Number values[kWidth];
    evaluate<Prologue>(arguments, kAlongRows ? outer : outer * kLength + step,
                       kAlongRows ? step : group, values);
    UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      total.add(lane % kResults, values[lane], kAlongRows ? step * kWidth + lane : step);
    }
  }
  total = merge_team(total);

  if constexpr (kSplits > 1) {
    Partials* shared = reinterpret_cast<Partials*>(arguments.workspace) + slot * kSplits;
    if (stores) {
      shared[split] = total;
    }
    if (!arrives_last(arguments.counters + tile)) {
      return;
    }
    total.clear();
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
