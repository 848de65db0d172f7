#include "passes/matching.h"

#include <algorithm>
#include <limits>

#include "ir/literal.h"
#include "ir/rewrite.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Value;

std::optional<double> number_within(Value value, int depth) {
  value = beneath<ir::Broadcast, ir::Reshape>(value);
  if (const auto* literal = value.node().as<ir::Literal>()) {
    return to_double(*literal);
  }
  if (const auto* size = value.node().as<ir::SizeValue>(); size && size->size.is_literal()) {
    return static_cast<double>(size->size.value());
  }
  if (depth == 0 || !value.node().is<ir::Cast>() || !ir::is_float(value.dtype())) {
    return std::nullopt;
  }
  const std::optional<double> number = number_within(value.input(0), depth - 1);
  return number ? std::optional(to_double(ir::make_literal(value.dtype(), *number))) : number;
}

std::optional<Scaled> split_quotient(Value value) {
  if (!value.node().is(ElementOp::Divide)) {
    return std::nullopt;
  }
  const std::optional<double> divisor = number_in(value.input(1));
  if (!divisor || *divisor == 0) {
    return std::nullopt;
  }
  return Scaled{value.input(0), 1 / *divisor};
}

/// A half type is divided by a number in float32.
std::optional<Scaled> split_half_quotient(Value narrowed) {
  const Value wide = narrowed.input(0);
  if (!ir::is_half(narrowed.dtype()) || wide.dtype() != DType::Float32) {
    return std::nullopt;
  }
  const std::optional<Scaled> quotient = split_quotient(wide);
  if (!quotient || !quotient->value.node().is<ir::Cast>() ||
      quotient->value.input(0).dtype() != narrowed.dtype()) {
    return std::nullopt;
  }
  return Scaled{quotient->value.input(0), quotient->factor};
}

}  // namespace

bool is_identity(Value value) {
  const ir::Node& node = value.node();
  if (node.is<ir::Reshape, ir::Broadcast, ir::Pad, ir::Cast, ir::Bitcast>()) {
    return node.type == value.input(0).node().type;
  }
  if (const auto* permute = node.as<ir::Permute>()) {
    return std::ranges::is_sorted(permute->axes);
  }
  if (const auto* slice = node.as<ir::Slice>()) {
    return slice->start == 0 && slice->step == 1 && node.type == value.input(0).node().type;
  }
  if (const auto* roll = node.as<ir::Roll>()) {
    return roll->shift == 0;
  }
  if (const auto* reduce = node.as<ir::Reduce>()) {
    return reduce->axes.empty();
  }
  return node.is<ir::Concat>() && node.inputs.size() == 1;
}

ir::Graph replace_matches(const ir::Graph& graph, const Pattern& pattern) {
  return rewrite(graph, [&](ir::Graph& result, ir::ValueId old, const ir::Values& inputs) {
    const Value value = emit(result, graph[old].op, inputs);
    // The Array API puts a view that changes nothing before most operands.
    if (is_identity(value)) {
      return inputs[0];
    }
    const std::optional<Value> match = ir::is_float(value.dtype()) ? pattern(value) : std::nullopt;
    return match ? reshape_once(*match, value.shape()) : value;
  });
}

std::vector<std::pair<Value, Value>> operand_orders(Value value, ElementOp op) {
  if (!value.node().is(op)) {
    return {};
  }
  return {{value.input(0), value.input(1)}, {value.input(1), value.input(0)}};
}

bool is_same(Value left, Value right) {
  for (int skipped = 0; skipped < kMaxSkipped && left.id() != right.id(); ++skipped) {
    if (!left.node().is<ir::Cast>() || !right.node().is<ir::Cast>() ||
        left.dtype() != right.dtype()) {
      return false;
    }
    left = left.input(0);
    right = right.input(0);
  }
  return left.id() == right.id();
}

std::optional<double> number_in(Value value) {
  return ir::is_float(value.dtype()) ? number_within(value, kMaxSkipped) : std::nullopt;
}

bool is_filled_with(Value value, const ir::Size& size) {
  if (size.is_literal()) {
    return number_in(value) == static_cast<double>(size.value());
  }
  // A half type would round the size.
  const Value converted = beneath<ir::Broadcast, ir::Reshape>(value);
  if (!converted.node().is<ir::Cast>() || ir::is_half(converted.dtype())) {
    return false;
  }
  const Value source = beneath<ir::Broadcast, ir::Reshape>(converted.input(0));
  const auto* found = source.node().as<ir::SizeValue>();
  return found != nullptr && found->size == size;
}

std::optional<Scaled> split_scale(Value value) {
  if (value.node().is<ir::Cast>()) {
    return split_half_quotient(value);
  }
  auto products = operand_orders(value, ElementOp::Multiply);
  if (value.node().is(ElementOp::ScaleShift) && number_in(value.input(2)) == 0) {
    products.emplace_back(value.input(0), value.input(1));
  }
  for (const auto& [x, factor] : products) {
    if (const std::optional<double> number = number_in(factor)) {
      return Scaled{x, *number};
    }
  }
  return split_quotient(value);
}

Value apply_scale(const Scaled& scaled) {
  const Value x = scaled.value;
  if (scaled.factor == 1) {
    return x;
  }
  const auto wide = [&](double number) {
    return full(x.graph(), ir::make_literal(ir::compute_type(x.dtype()), number), x.shape());
  };
  return apply(ElementOp::ScaleShift, {x, wide(scaled.factor), wide(-0.0)});
}

bool is_usable_scale(double scale) {
  return scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max();
}

std::optional<Value> repeated_along_rows(Value value) {
  const Value column = beneath<ir::Broadcast>(value);
  if (column.rank() == 0 || column.shape().back() != 1) {
    return std::nullopt;
  }
  return beneath<ir::Reshape>(column);
}

std::optional<Value> reduced_rows(Value value, ir::Reduction kind) {
  value = beneath<ir::Reshape>(value);
  const auto* reduce = value.node().as<ir::Reduce>();
  if (reduce == nullptr || reduce->kind != kind || reduce->axes != ir::Dims{value.rank() - 1}) {
    return std::nullopt;
  }
  return value.input(0);
}

Value reshape_once(Value x, const ir::Shape& shape) {
  return x.shape() == shape ? x : reshape(beneath<ir::Reshape>(x), shape);
}

Value permute_once(Value x, const ir::Dims& axes) {
  const auto* inner = x.node().as<ir::Permute>();
  return inner == nullptr ? permute(x, axes) : permute(x.input(0), ir::permuted(inner->axes, axes));
}

}  // namespace envoi::passes
