#pragma once

#include <vector>

#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {

/// Whether a block can take whole groups of a pixel's channels, in a value [pictures, pixels,
/// groups, channels of a group].
bool suits_group_norm(const ir::Type& grouped);

/// The passes of a norm that fusion/group_norm.h describes, in order.
std::vector<Launch> group_norm_kernels(const StepContext& context);

}  // namespace envoi::cuda
