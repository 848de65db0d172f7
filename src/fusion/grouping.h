#pragma once

#include <optional>
#include <vector>

#include "fusion/target.h"

/// Decides which values go to memory, and which anchor each step has. It builds no kernel.
namespace envoi::fusion {

/// An anchor's operand: `view` of the stored value `base`.
struct Operand {
  ir::ValueId base;
  View view;
};

/// One step that writes to the buffer of the stored value `owner`.
struct Group {
  ir::ValueId owner;
  /// For a Concat, Pad or Scatter, the operand that the step writes. Otherwise it writes `owner`
  /// itself.
  std::optional<std::size_t> part;
  std::optional<ir::ValueId> anchor;
  /// The Permute, Roll and Slice nodes between the anchor and what the step writes, in order.
  std::vector<ir::ValueId> shuffles;
  std::vector<Operand> operands;
  int route = 0;
  /// For an anchor that runs as a group norm, what `find_grouping_view` gives.
  std::optional<ir::ValueId> grouping_view;
};

struct Grouping {
  /// For each value, whether kernels load it rather than compute it.
  std::vector<bool> stored;
  /// In an order in which they can run.
  std::vector<Group> groups;
};

Grouping group_nodes(const ir::Graph& graph, const Target& target);

/// Whether the node is an anchor whose first operand is computed by a prologue.
bool has_prologue(const ir::Node& node);

/// Whether the node joins two single columns, as it does the parts of complex numbers.
bool interleaves(const ir::Node& node);

}  // namespace envoi::fusion
