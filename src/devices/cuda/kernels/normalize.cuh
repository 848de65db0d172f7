// Softmax or a norm of kRows rows, as a kernel of its own. With followers, a thread has one group.

#include "followers.cuh"
#include "normalization.cuh"

INLINE void run(const Arguments& arguments) {
  if constexpr (kNextMayStartEarly) {
    let_next_kernel_start();
  }
  const count_t wanted_row = count_t(blockIdx.x) * (kThreads / kTeam) + threadIdx.x / kTeam;
  const index_t row = lesser<count_t>(wanted_row, kRows - 1);
  const int member = threadIdx.x % kTeam;
  Normalization normalization{{arguments, row, member}};
  Followers followers;
  normalization.prefetch();
  followers.prefetch(arguments, row, member);
  await_inputs();
  normalization.fetch();
  followers.fetch(arguments, row, member);

  float values[2 * kWidth] = {};
  normalization.finish(wanted_row < kRows, [&](index_t, const auto& group) {
    UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      values[lane] = group[lane];
    }
  });
  meet_partner(values, kPartnerDistance / kWidth);
  if (wanted_row < kRows) {
    followers.finish(arguments, row, member, values);
  }
}
