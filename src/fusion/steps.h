#pragma once

#include "fusion/grouping.h"
#include "fusion/kernel_builder.h"

namespace envoi::fusion {

/// Chooses the grids of a group's kernels and builds them.
Step build_step(const KernelContext& context, const Group& group);

/// Leaves `step` storing its anchor's result in a new buffer, and gives the step that does the
/// rest.
Step split_off_epilogue(Step& step, std::vector<Buffer>& buffers);

/// A step that copies one buffer to another that is like it.
Step copy_step(BufferId source, BufferId target, const Buffer& like);

}  // namespace envoi::fusion
