// Softmax or a norm of kRows rows, as a kernel of its own.

#include "normalization.cuh"

INLINE void run(const Arguments& arguments) {
  const count_t row = count_t(blockIdx.x) * (kThreads / kTeam) + threadIdx.x / kTeam;
  Normalization normalization{
      {arguments, index_t(lesser<count_t>(row, kRows - 1)), int(threadIdx.x % kTeam)}};
  normalization.prefetch();
  await_inputs();
  normalization.fetch();
  normalization.finish(row < kRows, [](index_t, const auto&) {});
}
