#pragma once

#include "ir/conditions.h"
#include "ir/graph.h"

namespace envoi::ir {

/// The type of a node that is about to join `graph`. Throws GraphError if it breaks its rule.
Type infer_type(const Graph& graph, const Node& node);

/// Adds to `conditions` what the node's rule needs of its symbols, and that none of its symbolic
/// axes is empty. Throws NotLiteral for an axis that is empty in their example.
void assume_rule_holds(const Graph& graph, const Node& node, Conditions& conditions);

/// Throws GraphError for a negative size, or a rank or an element count above the limit.
void require_valid(const Shape& shape);

/// The multiply-adds of a product or attention, the taps of a pool, or else the elements of
/// `result`, which is the node's shape. A size that is symbolic or 0 counts as 1.
double count_operations(const Graph& graph, const Node& node, const Shape& result);

/// How many times a dilated window fits along an axis of `size`, padding included.
Size window_count(const Size& size, const Size& window, std::int64_t stride, std::int64_t dilation);

}  // namespace envoi::ir
