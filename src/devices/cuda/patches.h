#pragma once

#include "ir/graph.h"

namespace envoi::cuda {

/// A pixel of few channels is too short to copy in chunks. Where a convolution's windows lie side
/// by side, as a vision transformer's patches do, this takes each row of one as a single pixel.
ir::Graph merge_patch_rows(const ir::Graph& graph);

}  // namespace envoi::cuda
