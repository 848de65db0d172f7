#include <cmath>

#include "passes/matching.h"
#include "passes/recognize.h"

namespace envoi::passes {
namespace {

using ir::Value;

/// Only a shift of -0 leaves every number as it is.
bool shifts_zeros(Value value) {
  return value.node().is(ir::ElementOp::ScaleShift) &&
         !std::signbit(number_in(value.input(2)).value_or(0));
}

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
  // A float32 quotient between casts is left for the second of them, which then goes with it.
  const std::optional<Scaled> scaled = split_scale(value);
  const bool is_between_casts =
      value.node().is(ir::ElementOp::Divide) && value.input(0).node().is<ir::Cast>();
  if (!scaled || scaled->factor != 1 || shifts_zeros(value) || is_between_casts) {
    return std::nullopt;
  }
  return scaled->value;
}

}  // namespace

ir::Graph drop_scales(const ir::Graph& graph) {
  return replace_matches(graph, without_scale);
}

}  // namespace envoi::passes
