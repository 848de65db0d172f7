#include "passes/matching.h"
#include "passes/recognize.h"

namespace envoi::passes {
namespace {

using ir::Value;

std::optional<Value> with_unscaled_queries(Value attention) {
  const Value queries = attention.input(0);
  const std::optional<Scaled> scaled = split_scale(beneath<ir::Reshape>(queries));
  ir::Attention op = *attention.node().as<ir::Attention>();
  if (!scaled || !is_usable_scale(op.scale * scaled->factor)) {
    return std::nullopt;
  }
  op.scale *= scaled->factor;
  ir::Values operands = {reshape(scaled->value, queries.shape())};
  while (operands.size() < attention.node().inputs.size()) {
    operands.push_back(attention.input(operands.size()));
  }
  return emit(op, operands);
}

std::optional<Value> without_scale(Value value) {
  if (value.node().is<ir::Attention>()) {
    return with_unscaled_queries(value);
  }
  const std::optional<Scaled> quotient =
      value.node().is<ir::Cast>() ? split_scale(value) : std::nullopt;
  return quotient && quotient->factor == 1 ? std::optional(quotient->value) : std::nullopt;
}

}  // namespace

ir::Graph drop_scales(const ir::Graph& graph) {
  return replace_matches(graph, without_scale);
}

}  // namespace envoi::passes
