// A counting sort of the pairs of a GatherMatmul, in one block. An expert's pairs come in any
// order, which changes no result.

#include "experts.cuh"
#include "team.cuh"

/// Turns the counts into the places at which they start. One warp runs it.
INLINE void find_starts(const Arguments& arguments, uint32 (&counts)[kExperts]) {
  uint32 before = 0;
  NO_UNROLL for (int first = 0; first < kExperts; first += 32) {
    const int expert = first + threadIdx.x;
    const uint32 own = expert < kExperts ? counts[expert] : 0;
    uint32 end = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const uint32 earlier = __shfl_up_sync(kWholeWarp, end, distance);
      end += threadIdx.x >= distance ? earlier : 0;
    }
    if (expert < kExperts) {
      expert_starts(arguments)[expert] = counts[expert] = before + end - own;
    }
    before += shuffle(end, 31);
  }
  expert_starts(arguments)[kExperts] = before;
}

INLINE void run(const Arguments& arguments) {
  __shared__ uint32 counts[kExperts];
  for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) {
    counts[expert] = 0;
  }
  await_inputs();
  __syncthreads();
#pragma unroll 4
  for (index_t pair = threadIdx.x; pair < kRows; pair += kThreads) {
    atomicAdd(&counts[expert_of(arguments, pair)], 1);
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    find_starts(arguments, counts);
  }
  __syncthreads();
#pragma unroll 4
  for (index_t pair = threadIdx.x; pair < kRows; pair += kThreads) {
    pair_order(arguments)[atomicAdd(&counts[expert_of(arguments, pair)], 1)] = pair;
  }
}
