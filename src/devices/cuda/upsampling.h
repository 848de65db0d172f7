#pragma once

#include <optional>

#include "ir/graph.h"

namespace envoi::cuda {

/// Turns a half type's convolution of a picture whose pixels repeat, as after nearest upsampling,
/// into a transposed convolution of the small picture. Its taps are sums of the old ones, and its
/// phases take 4 products for 9 of a 3x3 filter. Nothing, if the graph has none.
std::optional<ir::Graph> absorb_upsampling(const ir::Graph& graph);

}  // namespace envoi::cuda
