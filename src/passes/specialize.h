#pragma once

#include <span>

#include "ir/conditions.h"
#include "ir/graph.h"

namespace envoi::passes {

/// How an array's elements lie in its memory.
struct Layout {
  ir::Dims dims;
  /// In elements. Empty when the array is dense and row-major.
  ir::Dims strides = {};

  /// Drops strides that make no difference, so that equal layouts compare equal.
  static Layout of(const ir::Dims& dims, const ir::Dims& strides);

  [[nodiscard]] bool is_dense() const { return strides.empty(); }
  /// Elements from the lowest address to the highest, gaps included.
  [[nodiscard]] std::int64_t span() const;
  /// Elements from the lowest address to the one whose coordinates are all zero.
  [[nodiscard]] std::int64_t origin() const;
};

/// The same with sizes that may be symbolic.
struct SymbolicLayout {
  ir::Shape dims;
  /// Their magnitudes. Empty when the array is dense and row-major.
  ir::Shape strides = {};
  /// For each stride, whether it is negative.
  std::vector<bool> runs_backward = {};
};

/// The graph for one call: every size is a literal, and no operator has an empty operand. An input
/// with strides becomes its flat memory and views of that, so that kernels read it where it lies.
/// An input may come with more axes than its type has, and is then reshaped.
/// Throws GraphError if these sizes break a shape rule.
ir::Graph specialize(const ir::Graph& graph, const ir::Bindings& bindings,
                     std::span<const Layout> inputs);

/// The same for a range of calls, with each symbol replaced by its entry in `symbols`. What the
/// graph then relies on joins `conditions`. Throws NotLiteral for a size that has to be fixed: one
/// that is 0 in their example, or is 1 there and is broadcast. Throws InputError if the example
/// fails a check of sizes.
ir::Graph specialize(const ir::Graph& graph, std::span<const ir::Size> symbols,
                     std::span<const SymbolicLayout> inputs, ir::Conditions& conditions);

}  // namespace envoi::passes
