#pragma once

#include "fusion/grouping.h"

namespace envoi::fusion {

/// The origins of the nodes that a group's step computes.
struct GroupOrigins {
  /// Of the anchor, and then of its prologue.
  ir::Origins anchor;
  /// A step that only copies has those of its views.
  ir::Origins body;
};

GroupOrigins find_origins(const ir::Graph& graph, const std::vector<bool>& stored,
                          const Group& group);

}  // namespace envoi::fusion
