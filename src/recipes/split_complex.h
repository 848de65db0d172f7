#pragma once

#include "ir/graph.h"

namespace envoi::recipes {

/// Computes each complex value as its two real parts. A complex input or output becomes a real one
/// with a last axis of 2. The graph has no host operator.
ir::Graph split_complex(const ir::Graph& graph);

}  // namespace envoi::recipes
