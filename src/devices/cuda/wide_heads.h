#pragma once

#include "ir/graph.h"

namespace envoi::cuda {

/// A thread cannot hold the sums of a head as wide as a VAE's. This makes such a head of a half
/// type two, which have its queries and keys, and half of its values each.
ir::Graph split_wide_heads(const ir::Graph& graph);

}  // namespace envoi::cuda
