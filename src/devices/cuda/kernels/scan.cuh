// A running reduction. A block takes each row, kThreads groups at a time.

#include "team.cuh"

INLINE void run(const Arguments& arguments) {
  const index_t groups = kColumns / kWidth;
  constexpr int kWarps = kThreads / 32;
  __shared__ Number warp_totals[kWarps];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;

  await_inputs();
  Number carry = identity();
  for (index_t first = 0; first < groups; first += kThreads) {
    // A thread past the end repeats the last group. Only those after it see the result.
    const index_t group = first + threadIdx.x;
    Number values[kWidth];
    evaluate<Prologue>(arguments, blockIdx.x, lesser(group, groups - 1), values);
    UNROLL for (int i = 1; i < kWidth; ++i) {
      values[i] = combine(values[i - 1], values[i]);
    }

    Number running = values[kWidth - 1];
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const Number earlier = shuffle(running, lane - distance);
      running = lane >= distance ? combine(earlier, running) : running;
    }
    const Number earlier_lanes = shuffle(running, lane - 1);
    if (lane == 31) {
      warp_totals[warp] = running;
    }
    __syncthreads();
    Number before = carry;
    UNROLL for (int other = 0; other < kWarps; ++other) {
      before = other == warp ? carry : before;
      carry = combine(carry, warp_totals[other]);
    }
    __syncthreads();

    before = lane > 0 ? combine(before, earlier_lanes) : before;
    UNROLL for (Number& value : values) {
      value = combine(before, value);
    }
    if (group < groups) {
      evaluate<Body>(arguments, blockIdx.x, group, values);
    }
  }
}
