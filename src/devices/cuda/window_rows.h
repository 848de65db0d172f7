#pragma once

#include <optional>

#include "ir/graph.h"

namespace envoi::cuda {

/// A pixel of few channels, as in a network's first convolution, is too short to copy in chunks.
/// This makes each row of a window the channels of one pixel, which is im2col along the width
/// alone. It gives nothing if no convolution gains. The new weights are still to be folded.
std::optional<ir::Graph> merge_window_rows(const ir::Graph& graph);

}  // namespace envoi::cuda
