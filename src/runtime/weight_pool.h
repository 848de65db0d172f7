#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "ir/graph.h"

namespace envoi::runtime {

/// Gives the stages of one executor the same Weight wherever they are sure to have the same bytes,
/// so that the device keeps one copy. That is so for weights under one key, and for those that are
/// folded in the same way from the same weights. It keeps none of them alive.
class WeightPool {
 public:
  /// Replaces the weights that an earlier graph has too, and takes in the others.
  void share(ir::Graph& graph);

  /// Drops the entries of weights that no longer exist.
  void sweep();

 private:
  [[nodiscard]] ir::WeightPtr find(std::uint64_t hash, const ir::Weight& weight) const;

  std::unordered_multimap<std::uint64_t, std::weak_ptr<const ir::Weight>> weights_;
};

}  // namespace envoi::runtime
