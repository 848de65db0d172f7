#include <algorithm>

#include "passes/matching.h"
#include "passes/matrix_stacks.h"
#include "passes/recognize.h"

namespace envoi::passes {
namespace {

using ir::Value;

std::optional<Value> match_grouped_product(Value value) {
  const Value left = value.input(0);
  const Value right = value.input(1);
  // A kernel reads a plain broadcast where it lies. Only one that a reshape has merged is copied.
  // A half type of rank 3 may be baddbmm, whose bias must stay next to the product.
  if (right.node().is<ir::Broadcast>() || (ir::is_half(value.dtype()) && value.rank() == 3)) {
    return std::nullopt;
  }
  const std::optional<Repetition> repetition = find_repetition(right);
  if (!repetition) {
    return std::nullopt;
  }
  ir::Shape stacked = stack_shape(leading_sizes(repetition->distinct), left);
  stacked.end()[-2] = stacked.end()[-2] * repetition->copies;
  return emit(ir::Matmul{}, {reshape_once(left, stacked), repetition->distinct});
}

/// tanh(q @ k * scale / cap) with one factor. The casts around a half type's division would keep
/// the rest out of the product's kernel.
std::optional<Value> match_capped_scores(Value value) {
  if (!value.node().is(ir::ElementOp::Tanh)) {
    return std::nullopt;
  }
  const std::optional<Scaled> capped = split_scale(value.input(0));
  const std::optional<Scaled> scores = capped ? split_scale(capped->value) : std::nullopt;
  if (!capped || !scores || !beneath<ir::Reshape>(scores->value).node().is<ir::Matmul>()) {
    return std::nullopt;
  }
  const double factor = scores->factor * capped->factor;
  if (!is_usable_scale(factor)) {
    return std::nullopt;
  }
  return apply(ir::ElementOp::Tanh, {apply_scale({scores->value, factor})});
}

std::optional<Value> match_unfused_attention(Value value) {
  return value.node().is<ir::Matmul>() ? match_grouped_product(value) : match_capped_scores(value);
}

}  // namespace

ir::Graph stack_grouped_queries(const ir::Graph& graph) {
  const auto is_batched = [&](const ir::Node& node) {
    return node.is<ir::Matmul>() && graph[node.inputs[1]].type.rank() > 2;
  };
  return std::ranges::any_of(graph, is_batched) ? replace_matches(graph, match_unfused_attention)
                                                : graph;
}

}  // namespace envoi::passes
