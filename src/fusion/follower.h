#pragma once

#include <cstdint>
#include <optional>

#include "fusion/schedule.h"

namespace envoi::fusion {

/// An elementwise step as it runs inside the kernel of the product or norm whose result it reads.
/// Each of its elements needs one element of that result, and perhaps its partner in the same row:
/// a rotation needs the other half of the head, and a gate the other projection.
struct Follower {
  /// It has the leader's rows, and of each the columns from this one on.
  std::int64_t first_column = 0;
  /// The columns are pairs of runs of this length, and partners lie alike in the two runs of a
  /// pair. It is 0 if no partner is needed.
  std::int64_t partner_distance = 0;
  /// Anchor 0 stands for the column, and anchor 1 for its partner.
  Kernel body;
};

/// Nothing if the step reads the leader's result in any other way.
std::optional<Follower> as_follower(const Step& step, const Step& leader);

}  // namespace envoi::fusion
