#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace envoi::passes {

/// Which values of a graph depend on no input and no symbol. The graph may grow meanwhile.
class Constness {
 public:
  explicit Constness(const ir::Graph& graph) : graph_(graph) {}

  bool holds(ir::ValueId id);

  /// If `id` is a constant that varies along its last axis alone, the value that it broadcasts.
  std::optional<ir::ValueId> channel_vector(ir::ValueId id);

 private:
  const ir::Graph& graph_;
  std::vector<bool> known_;
};

/// The value that `id` repeats, if it varies along the last axis alone.
std::optional<ir::ValueId> repeated_vector(const ir::Graph& graph, ir::ValueId id);

}  // namespace envoi::passes
