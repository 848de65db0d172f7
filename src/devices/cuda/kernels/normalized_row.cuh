// A thread's part in one row of a norm with followers, in the phases of a body. If they need
// partners, a thread has one group. A kernel includes this once for each such norm, after
// followers.cuh.

#include "normalization.cuh"

struct NormalizedRow {
  Normalization normalization;
  AllFollowers<FOLLOWERS> followers;
  bool exists;

  /// A block's teams take the rows in turn, and this is the turn.
  INLINE NormalizedRow(const Arguments& arguments, count_t turn)
      : normalization{{arguments, index_t(lesser<count_t>(wanted_row(turn), kRows - 1)),
                       int(threadIdx.x % kTeam)}},
        exists(wanted_row(turn) < kRows) {}

  static INLINE count_t wanted_row(count_t turn) {
    return turn * (kThreads / kTeam) + threadIdx.x / kTeam;
  }

  INLINE void prefetch() {
    const Share& share = normalization.share;
    normalization.prefetch();
    if constexpr (kPartnerDistance > 0) {
      followers.prefetch(share.arguments, share.row, share.member);
    }
  }

  INLINE void fetch() {
    const Share& share = normalization.share;
    normalization.fetch();
    if constexpr (kPartnerDistance > 0) {
      followers.fetch(share.arguments, share.row, share.member);
    }
  }

  /// The whole block must call it.
  INLINE void finish() {
    const Share& share = normalization.share;
    if constexpr (kPartnerDistance == 0) {
      normalization.finish(exists, [&](index_t group, auto& values) {
        evaluate<AllFollowers<FOLLOWERS>>(share.arguments, share.row, group, values);
      });
      return;
    }
    float values[2 * kWidth] = {};
    normalization.finish(exists, [&](index_t, const auto& group) {
      UNROLL for (int lane = 0; lane < kWidth; ++lane) {
        values[lane] = group[lane];
      }
    });
    meet_partner<kPartnerDistance>(values, kPartnerDistance / kWidth);
    if (exists) {
      followers.finish(share.arguments, share.row, share.member, values);
    }
  }
};
