#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "generation/step_method.h"

namespace envoi::generation {

/// The model does something that a paged cache has no place for, which the message names.
class NotPageable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Attention to a cache that the token's own key and value have just been written to.
struct AttentionLayer {
  ir::PagedAttention op;
  /// Each has its heads in order, whatever its shape.
  ir::ValueId result;
  ir::ValueId query;
  ir::ValueId key;
  ir::ValueId value;
  std::int64_t groups;
  std::int64_t key_size;
  std::int64_t value_size;
};

/// A model's graph for one token. Running it on each token in turn is what generating means, so
/// nothing that is built from it can mix two sequences.
struct TokenGraph {
  /// Throws NotPageable.
  explicit TokenGraph(const StepMethod& step);

  /// Its checks hold for every token of the vocabulary and every position of the cache.
  ir::Graph graph;
  ir::ValueId logits = 0;
  /// In the graph's order.
  std::vector<AttentionLayer> layers;
};

}  // namespace envoi::generation
