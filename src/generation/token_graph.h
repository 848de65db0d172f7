#pragma once

#include <cstdint>
#include <optional>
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
  std::optional<ir::ValueId> sinks = std::nullopt;
  /// The earlier layer whose cache it reads, if it writes none of its own.
  std::optional<std::size_t> owner = std::nullopt;
};

/// A state that starts as zeros, and that each token replaces.
struct RecurrentLayer {
  /// Of a Recurrence, the token's own part. Or else `source` itself.
  ir::ValueId result;
  /// A Recurrence, or a Concat of the latest rows that the state holds and the token's own, which
  /// is what a short convolution reads.
  ir::ValueId source;
};

/// A model's graph for one token. Running it on each token in turn is what generating means, so
/// nothing that is built from it can mix two sequences.
struct TokenGraph {
  /// Throws NotPageable.
  explicit TokenGraph(const StepMethod& step);

  /// Its checks hold for every token of the vocabulary and every position of the cache.
  ir::Graph graph;
  ir::ValueId logits = 0;
  std::int64_t embedding_width = 0;
  /// Both are in the graph's order.
  std::vector<AttentionLayer> layers;
  std::vector<RecurrentLayer> recurrent_layers;
};

}  // namespace envoi::generation
