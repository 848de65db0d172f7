#pragma once

#include <cstddef>
#include <vector>

#include "fusion/schedule.h"

namespace envoi::fusion {

struct Arena {
  std::size_t bytes = 0;
  /// For each buffer of the schedule. Only those of Temporary buffers mean anything.
  std::vector<std::size_t> offsets;
};

/// Places the Temporary buffers so that two overlap only if their lives do not.
Arena plan_memory(const Schedule& schedule, std::size_t alignment);

}  // namespace envoi::fusion
