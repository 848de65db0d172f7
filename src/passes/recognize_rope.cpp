#include <algorithm>

#include "ir/literal.h"
#include "passes/matching.h"
#include "passes/recognize.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Value;

bool is_part_of_rows(Value value, const ir::Size& start, const ir::Size& length) {
  const auto* slice = value.node().as<ir::Slice>();
  return slice != nullptr && slice->axis == value.rank() - 1 && slice->step == 1 &&
         slice->start == start && slice->length == length;
}

/// x, if the value is concat(-upper, lower) of the two halves of the rows of x.
std::optional<Value> before_rotating(Value value) {
  const auto* concat = value.node().as<ir::Concat>();
  if (concat == nullptr || concat->axis != value.rank() - 1 || value.node().inputs.size() != 2 ||
      !value.input(0).node().is(ElementOp::Negate)) {
    return std::nullopt;
  }
  const Value upper = value.input(0).input(0);
  const Value lower = value.input(1);
  const ir::Size& half = lower.shape().back();
  if (!is_part_of_rows(lower, 0, half) || !is_part_of_rows(upper, half, half)) {
    return std::nullopt;
  }
  const Value x = lower.input(0);
  const bool is_whole = upper.input(0).id() == x.id() && x.shape().back() == half * 2;
  return is_whole ? std::optional(x) : std::nullopt;
}

Value swap_halves(Value x, const ir::Size& half) {
  ir::Shape halves = x.shape();
  halves.back() = 2;
  halves.push_back(half);
  return reshape(flip(reshape_once(x, halves), x.rank() - 1), x.shape());
}

/// The sign moves to the sines, which all layers share.
Value negate_lower_half(Value sines, const ir::Size& half, const ir::Size& width) {
  ir::Graph& graph = sines.graph();
  const Value middle = half.is_literal()
                           ? emit(graph, ir::make_integer_literal(DType::Int64, half.value()))
                           : emit(graph, ir::SizeValue{half});
  const Value is_lower = emit(graph, ir::Iota{width}) < broadcast(middle, {width});
  ir::Shape shape = sines.shape();
  shape.back() = width;
  return select(broadcast(is_lower, shape), broadcast(-sines, shape), broadcast(sines, shape));
}

std::optional<Value> match_rope(Value value) {
  for (const auto& [rotated, sines] : operand_orders(value, ElementOp::Multiply)) {
    const std::optional<Value> x = before_rotating(rotated);
    if (!x || x->shape().size() == ir::kMaxRank) {
      continue;
    }
    const ir::Size& half = rotated.input(1).shape().back();
    const Value factor = negate_lower_half(beneath<ir::Broadcast>(sines), half, x->shape().back());
    return swap_halves(*x, half) * broadcast(factor, x->shape());
  }
  return std::nullopt;
}

}  // namespace

ir::Graph recognize_rope(const ir::Graph& graph) {
  const auto is_concat = [](const ir::Node& node) { return node.is<ir::Concat>(); };
  return std::ranges::any_of(graph, is_concat) ? replace_matches(graph, match_rope) : graph;
}

}  // namespace envoi::passes
