#pragma once

#include <cstdint>
#include <optional>

#include "fusion/schedule.h"

namespace envoi::fusion {

/// An elementwise step as it runs inside the kernel of the GEMV whose result it reads. Each of
/// its elements needs one column of that result, and perhaps the column's partner: a rotation needs
/// the other half of the head, and a gate the other projection.
struct Follower {
  /// The column of its first element. Those of the others follow in order.
  std::int64_t first_column = 0;
  /// The columns are pairs of runs of this length, and partners lie alike in the two runs of a
  /// pair. It is 0 if no partner is needed.
  std::int64_t partner_distance = 0;
  /// Anchor 0 stands for the column, and anchor 1 for its partner.
  Kernel body;
};

/// Nothing if the step reads the result in any other way.
std::optional<Follower> as_follower(const Step& step, const Step& gemv);

}  // namespace envoi::fusion
