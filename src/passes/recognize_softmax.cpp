#include <algorithm>

#include "passes/matching.h"
#include "passes/recognize.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Value;

/// Whether `value` repeats, along each row of x, that row's reduction.
bool spreads_reduction(Value value, ir::Reduction kind, Value x) {
  const std::optional<Value> column = repeated_along_rows(value);
  const std::optional<Value> rows = column ? reduced_rows(*column, kind) : std::nullopt;
  return rows && is_same(*rows, x);
}

/// Without the maximum, the formula overflows where a softmax does not, and is left alone.
std::optional<Value> match_softmax(Value value) {
  if (!value.node().is(ElementOp::Divide)) {
    return std::nullopt;
  }
  const Value powers = value.input(0);
  if (!powers.node().is(ElementOp::Exp) || !powers.input(0).node().is(ElementOp::Subtract)) {
    return std::nullopt;
  }
  const Value shifted = powers.input(0);
  const Value x = shifted.input(0);
  if (!spreads_reduction(shifted.input(1), ir::Reduction::Maximum, x) ||
      !spreads_reduction(value.input(1), ir::Reduction::Sum, powers)) {
    return std::nullopt;
  }
  return emit(ir::Softmax{}, {x});
}

}  // namespace

ir::Graph recognize_softmax(const ir::Graph& graph) {
  const auto is_exp = [](const ir::Node& node) { return node.is(ElementOp::Exp); };
  return std::ranges::any_of(graph, is_exp) ? replace_matches(graph, match_softmax) : graph;
}

}  // namespace envoi::passes
