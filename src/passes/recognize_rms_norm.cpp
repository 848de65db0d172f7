#include <algorithm>

#include "ir/literal.h"
#include "passes/constness.h"
#include "passes/matching.h"
#include "passes/recognize.h"

// The norm is found first with a weight of 1. It then takes in the casts around it, and its weight.
namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Value;

bool is_square_of(Value value, Value x) {
  if (value.node().is(ElementOp::Pow)) {
    return is_same(value.input(0), x) && number_in(value.input(1)) == 2;
  }
  return value.node().is(ElementOp::Multiply) && is_same(value.input(0), x) &&
         is_same(value.input(1), x);
}

bool is_mean_square(Value mean, Value x) {
  if (!mean.node().is(ElementOp::Divide)) {
    return false;
  }
  const std::optional<Value> squares = reduced_rows(mean.input(0), ir::Reduction::Sum);
  return squares && is_square_of(*squares, x) && is_filled_with(mean.input(1), x.shape().back());
}

std::optional<Value> under_root(Value value) {
  value = beneath<ir::Reshape>(value);
  const bool is_root = value.node().is(ElementOp::Sqrt) ||
                       (value.node().is(ElementOp::Pow) && number_in(value.input(1)) == 0.5);
  return is_root ? std::optional(value.input(0)) : std::nullopt;
}

std::optional<Value> under_inverse_root(Value value) {
  if (value.node().is(ElementOp::Divide) && number_in(value.input(0)) == 1) {
    return under_root(value.input(1));
  }
  const bool is_inverse = value.node().is(ElementOp::Rsqrt) ||
                          (value.node().is(ElementOp::Pow) && number_in(value.input(1)) == -0.5);
  return is_inverse ? std::optional(value.input(0)) : std::nullopt;
}

Value unweighted_norm(Value x, double epsilon) {
  const Value ones = full(x.graph(), ir::make_literal(x.dtype(), 1), {x.shape().back()});
  return emit(ir::RmsNorm{epsilon}, {x, ones});
}

bool is_unweighted_norm(Value value) {
  return value.node().is<ir::RmsNorm>() && number_in(value.input(1)) == 1;
}

/// The norm of x, if `scale` is the root or inverse root of each row's mean square plus a number.
std::optional<Value> normalized(Value x, Value scale, const Pattern& find_radicand) {
  const std::optional<Value> root = repeated_along_rows(scale);
  const std::optional<Value> radicand = root ? find_radicand(*root) : std::nullopt;
  if (!radicand) {
    return std::nullopt;
  }
  const Value sum = beneath<ir::Reshape>(*radicand);
  for (const auto& [mean, addend] : operand_orders(sum, ElementOp::Add)) {
    const std::optional<double> epsilon = number_in(addend);
    if (epsilon && is_mean_square(beneath<ir::Reshape>(mean), x)) {
      return unweighted_norm(x, *epsilon);
    }
  }
  return std::nullopt;
}

/// A half type's norm is computed in float32 anyway, and rounded once.
std::optional<Value> narrowed(Value norm, DType dtype) {
  if (!is_unweighted_norm(norm) || norm.dtype() != DType::Float32 || !ir::is_half(dtype)) {
    return std::nullopt;
  }
  const Value wide = norm.input(0);
  if (!wide.node().is<ir::Cast>() || wide.input(0).dtype() != dtype) {
    return std::nullopt;
  }
  return unweighted_norm(wide.input(0), norm.node().as<ir::RmsNorm>()->epsilon);
}

std::optional<Value> weighted(Value norm, Value factor) {
  if (!is_unweighted_norm(norm)) {
    return std::nullopt;
  }
  const std::optional<ir::ValueId> weight = repeated_vector(factor.graph(), factor.id());
  if (!weight) {
    return std::nullopt;
  }
  const Value vector = reshape_once({factor.graph(), *weight}, {norm.shape().back()});
  return emit(norm.node().op, {norm.input(0), vector});
}

std::optional<Value> match_rms_norm(Value value) {
  if (value.node().is<ir::Cast>()) {
    return narrowed(value.input(0), value.dtype());
  }
  if (value.node().is(ElementOp::Divide)) {
    return normalized(value.input(0), value.input(1), under_root);
  }
  for (const auto& [x, factor] : operand_orders(value, ElementOp::Multiply)) {
    if (const std::optional<Value> norm = normalized(x, factor, under_inverse_root)) {
      return norm;
    }
    if (const std::optional<Value> norm = weighted(x, factor)) {
      return norm;
    }
  }
  return std::nullopt;
}

}  // namespace

ir::Graph recognize_rms_norm(const ir::Graph& graph) {
  const auto may_be_part = [](const ir::Node& node) { return node.is<ir::Reduce, ir::RmsNorm>(); };
  return std::ranges::any_of(graph, may_be_part) ? replace_matches(graph, match_rms_norm) : graph;
}

}  // namespace envoi::passes
