#pragma once

#include "ir/graph.h"

namespace envoi::passes {

/// Makes the weights that a branch or loop takes as operands constants of its own graphs, so that a
/// device packs them once and not at every turn.
ir::Graph capture_constants(const ir::Graph& graph);

}  // namespace envoi::passes
