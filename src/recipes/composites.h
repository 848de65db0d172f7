#pragma once

#include <functional>

#include "ir/value.h"

namespace envoi::recipes {

/// Whether a device runs a composite whole. It is also asked about those that a recipe uses.
using HasKernel = std::function<bool(const ir::Graph& graph, const ir::Node& node)>;

/// Replaces each composite that has no kernel by its recipe. The graph's sizes are literals.
ir::Graph expand_composites(const ir::Graph& graph, const HasKernel& has_kernel);

}  // namespace envoi::recipes
