#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fusion/reuse.h"
#include "generation/token_graph.h"

namespace envoi::generation {

/// Small enough that a short conversation wastes little, and large enough for a GPU's bulk copies.
inline constexpr std::int64_t kPageSize = 32;

/// A model's step on a flat batch of tokens, with its cache in pages.
///
/// The layers form groups that have one window each. A page holds kPageSize positions of one
/// group, so all groups draw on the same pages, and each frees those that its window has left.
struct PagedGraph {
  enum Symbol : std::uint8_t { kTokens, kSpans, kWidth, kRows, kPages, kSlots, kSymbols };

  /// A page is [heads, positions, size], or else has its positions first. Throws NotPageable.
  PagedGraph(const TokenGraph& model, std::optional<DType> cache_dtype, bool has_positions_first);

  /// Its inputs are, in int64:
  ///   tokens [kTokens] and their positions [kTokens]
  ///   each token's page [groups, kTokens], and its row in that page [kTokens]
  ///   spans [kSpans, 3] and tables [groups, kSpans, kWidth], as for PagedAttention
  ///   rows [kRows]: the tokens whose logits are wanted
  ///   with recurrent layers: the owners [kTokens], sources and targets [kSpans] of RecurrentGraph
  /// then any embeddings in float32 [kTokens, 1, 1, width],
  /// and then the pools, with those of pages first. Its outputs are the logits [kRows, vocabulary],
  /// and then the pools.
  ir::Graph graph;
  std::vector<fusion::Reuse> donations;
  /// What each pool holds of one page. The pool has a further first axis, of kPages.
  std::vector<ir::Type> pools;
  /// The same for the pools of recurrent states, whose first axis is of kSlots.
  std::vector<ir::Type> state_pools;
  /// Of each group. 0 keeps every position.
  std::vector<std::int64_t> windows;
};

}  // namespace envoi::generation
