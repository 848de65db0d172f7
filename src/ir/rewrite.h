#pragma once

#include <functional>
#include <optional>

#include "ir/value.h"

namespace envoi::ir {

/// Gets a node of the old graph and its operands in the new one. It returns the node's replacement,
/// or nothing to have the node copied.
using Rule = std::function<std::optional<Value>(Graph& graph, ValueId old, const Values& inputs)>;

/// A new graph with `rule` applied to every node in order, less the nodes that nothing needs.
/// What a rule adds gets the origins of the node, and of those that it has made needless.
Graph rewrite(const Graph& source, const Rule& rule);

/// Gets a node of the old graph and its operands in the new one, and returns its replacement.
using Replace = std::function<Value(const Node& node, Values inputs)>;

/// Rewrites the nodes that `matches`, and copies the others. A graph without any stays as it is.
Graph rewrite_matching(const Graph& source, const std::function<bool(const Node&)>& matches,
                       const Replace& replace);

/// Keeps the inputs, the nodes that bind symbols, and whatever the outputs need.
Graph remove_dead_nodes(Graph graph);

/// Copies `root`, which depends on no input, and all that it is computed from, into `target`.
Value copy_constant(const Graph& source, ValueId root, Graph& target);

}  // namespace envoi::ir
