// Softmax or a norm of kRows rows, as a kernel of its own.

#include "followers.cuh"
#include "normalized_row.cuh"

INLINE void run(const Arguments& arguments) {
  if constexpr (kNextMayStartEarly) {
    let_next_kernel_start();
  }
  NormalizedRow row(arguments, blockIdx.x);
  row.prefetch();
  await_inputs();
  row.fetch();
  row.finish();
}
