#pragma once

#include "ir/graph.h"

namespace envoi::ir {

/// The type of a node that is about to join `graph`. Throws GraphError if it breaks its rule.
Type infer_type(const Graph& graph, const Node& node);

/// How many times a dilated window fits along an axis of `size`, padding included.
Size window_count(const Size& size, const Size& window, std::int64_t stride, std::int64_t dilation);

}  // namespace envoi::ir
