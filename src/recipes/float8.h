#pragma once

#include "ir/graph.h"

namespace envoi::recipes {

/// Replaces ToE4M3 and FromE4M3 by primitives, for the device that folds another's constants.
ir::Graph expand_float8_codes(const ir::Graph& graph);

}  // namespace envoi::recipes
