#pragma once

#include "ir/graph.h"

namespace envoi::recipes {

/// Leaves only real dtypes and the elementwise primitives. A complex input or output becomes a real
/// one with a last axis of 2.
ir::Graph expand_elementwise(const ir::Graph& graph);

}  // namespace envoi::recipes
