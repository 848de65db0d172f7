#pragma once

// Exchanges within a team: the threads of a block that work on one row.

constexpr uint32 kWholeWarp = 0xffffffff;

/// The `value` of another lane of the warp.
template <class T>
INLINE T shuffle(T value, int source_lane) {
  union {
    T value;
    uint32 words[(sizeof(T) + 3) / 4];
  } parts = {value};
  UNROLL for (uint32& word : parts.words) {
    word = __shfl_sync(kWholeWarp, word, source_lane);
  }
  return parts.value;
}

/// Gives each of kSize threads, which lie kSpacing apart, the combination of their values. Both
/// are powers of two. The whole block must call it.
template <int kSize, int kSpacing = 1, class T, class Combine>
INLINE T combine_team(T value, Combine combine) {
  constexpr int kReach = kSize * kSpacing;
  UNROLL for (int distance = kSpacing; distance < lesser(kReach, 32); distance *= 2) {
    value = combine(value, shuffle(value, threadIdx.x ^ distance));
  }
  if constexpr (kReach > 32 && kSize > 1) {
    constexpr int kStep = kSpacing > 32 ? kSpacing : 32;
    __shared__ T values[kThreads];
    values[threadIdx.x] = value;
    __syncthreads();
    const int first = threadIdx.x / kReach * kReach + threadIdx.x % kStep;
    value = values[first];
    UNROLL for (int offset = kStep; offset < kReach; offset += kStep) {
      value = combine(value, values[first + offset]);
    }
    __syncthreads();
  }
  return value;
}

template <int kSize, int kSpacing = 1, class T>
INLINE T sum_team(T value) {
  return combine_team<kSize, kSpacing>(value, [](T a, T b) { return a + b; });
}

/// Whether all other blocks that share the counter have been here. It ends at zero again.
INLINE bool arrives_last(uint32* counter, uint32 splits) {
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && atomicInc(counter, splits - 1) == splits - 1;
  const bool result = __syncthreads_or(last);
  __threadfence();
  return result;
}
