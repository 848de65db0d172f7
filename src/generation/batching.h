#pragma once

#include <vector>

#include "ir/value.h"

namespace envoi::generation {

/// A value of a graph for one token, as a graph for many has it.
struct Batched {
  ir::Value value;
  /// If so, it has a further first axis for the tokens. Else they all share it.
  bool has_rows;
};

/// The node for `rows` tokens at once, as vmap would give it. Throws NotPageable.
Batched batch_node(ir::Graph& graph, const ir::Node& node, const std::vector<Batched>& operands,
                   const ir::Size& rows);

/// The value with an axis for the rows, whether or not it had one.
ir::Value with_rows(const Batched& operand, const ir::Size& rows);

}  // namespace envoi::generation
