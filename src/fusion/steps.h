#pragma once

#include "fusion/grouping.h"
#include "fusion/kernel_builder.h"

namespace envoi::fusion {

/// Chooses the grids of a group's kernels and builds them.
Step build_step(const KernelContext& context, const Group& group);

/// A step that copies one buffer to another that is like it.
Step copy_step(BufferId source, BufferId target, const Buffer& like);

}  // namespace envoi::fusion
