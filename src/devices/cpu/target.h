#pragma once

#include <cstdint>
#include <span>

#include "fusion/schedule.h"

namespace envoi::cpu {

enum class Steps : std::uint8_t { Fastest, Fewest };

/// Expands the composites that the device has no kernel for, and fuses what its kernels can take.
fusion::Schedule make_schedule(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                               Steps steps = Steps::Fastest);

}  // namespace envoi::cpu
