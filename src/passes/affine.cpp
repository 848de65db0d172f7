#include "passes/affine.h"

#include <algorithm>

#include "passes/matching.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Shape;
using ir::Value;

/// How many leading axes of two shapes hold as many elements, for the most of `from` that are 1 in
/// `parameter`.
std::pair<std::int64_t, std::int64_t> repeated_prefix(const Shape& parameter, const Shape& from,
                                                      const Shape& to) {
  const auto is_one = [](const ir::Size& size) { return size == 1; };
  for (auto count = std::ranges::find_if_not(parameter, is_one) - parameter.begin(); count > 0;
       --count) {
    const ir::Size elements = ir::product(std::span(from).first(count));
    for (std::int64_t other = 0; other <= std::ssize(to); ++other) {
      if (ir::product(std::span(to).first(other)) == elements) {
        return {count, other};
      }
    }
  }
  return {0, 0};
}

/// The parameter of a value that is reshaped. The axes at either end along which it repeats stay 1.
Value reshape_parameter(Value parameter, Shape from, Shape to) {
  Shape own = parameter.shape();
  for (int end = 0; end < 2; ++end) {
    const auto [before, after] = repeated_prefix(own, from, to);
    std::fill_n(from.begin(), before, 1);
    std::fill_n(to.begin(), after, 1);
    for (Shape* shape : {&own, &from, &to}) {
      std::ranges::reverse(*shape);
    }
  }
  return reshape(broadcast(parameter, from), to);
}

Value view_parameter(Value parameter, Value view) {
  if (ir::product(parameter.shape()) == 1) {
    return reshape_once(parameter, Shape(view.rank(), 1));
  }
  if (view.node().is<ir::Reshape>()) {
    return reshape_parameter(parameter, view.input(0).shape(), view.shape());
  }
  const auto* slice = view.node().as<ir::Slice>();
  const bool repeats = slice != nullptr && parameter.shape()[slice->axis] == 1;
  return repeats ? parameter : emit(view.node().op, {parameter});
}

bool is_view(const ir::Node& node) {
  return node.is<ir::Reshape, ir::Permute, ir::Slice>();
}

/// The value as a parameter.
Value unrepeated(Value value, int depth = 0) {
  if (value.node().is<ir::Broadcast>()) {
    return value.input(0);
  }
  if (depth == kMaxSkipped || !is_view(value.node())) {
    return value;
  }
  const Value source = unrepeated(value.input(0), depth + 1);
  return source.id() == value.input(0).id() ? value : view_parameter(source, value);
}

/// Whether the value is the same kind of Affine as its first operand.
bool continues(Value value, bool is_float8) {
  const ir::Node& node = value.node();
  if (is_float8) {
    return ir::compute_type(value.dtype()) == DType::Float32 && !node.is(ElementOp::Subtract);
  }
  const bool is_integer = value.dtype() == DType::Int32 && !node.is(ElementOp::Multiply);
  return is_view(node) || (!node.is<ir::Cast>() && (value.dtype() == DType::Float32 || is_integer));
}

std::optional<Affine> find_affine(Value value, int depth) {
  const ir::Node& node = value.node();
  if (node.is(ElementOp::FromE4M3)) {
    return Affine{.codes = value.input(0), .is_float8 = true};
  }
  const bool is_cast = node.is<ir::Cast>();
  if (is_cast &&
      (value.input(0).dtype() == DType::Int8 || value.input(0).dtype() == DType::UInt8)) {
    return Affine{value.input(0)};
  }
  const bool is_arithmetic = node.is(ElementOp::Multiply) || node.is(ElementOp::Subtract);
  if (depth == kMaxSkipped || !(is_view(node) || is_cast || is_arithmetic)) {
    return std::nullopt;
  }
  std::optional<Affine> affine = find_affine(value.input(0), depth + 1);
  if (!affine || affine->codes.node().type.elements() == 0 ||
      !continues(value, affine->is_float8)) {
    return std::nullopt;
  }
  if (is_cast) {
    return affine;
  }
  if (is_view(node)) {
    const auto view = [&](const std::optional<Value>& parameter) {
      return parameter ? std::optional(view_parameter(*parameter, value)) : std::nullopt;
    };
    return Affine{emit(node.op, {affine->codes}), view(affine->zero), view(affine->scale),
                  affine->is_float8};
  }
  const Value parameter = unrepeated(value.input(1));
  if (node.is(ElementOp::Multiply)) {
    const Value scale = cast(parameter, DType::Float32);
    affine->scale = affine->scale ? multiply_parameters(*affine->scale, scale) : scale;
    return affine;
  }
  const bool is_bare = !affine->zero && !affine->scale;
  return is_bare ? std::optional(Affine{affine->codes, parameter}) : std::nullopt;
}

}  // namespace

std::optional<Affine> as_affine(Value value) {
  return find_affine(value, 0);
}

Value multiply_parameters(Value left, Value right) {
  Shape shape = left.shape();
  for (std::int64_t axis = 0; axis < left.rank(); ++axis) {
    shape[axis] = shape[axis] == 1 ? right.shape()[axis] : shape[axis];
  }
  return broadcast(left, shape) * broadcast(right, shape);
}

bool repeats_along(const std::optional<Value>& parameter, std::int64_t first, std::int64_t end) {
  return !parameter || ir::product(std::span(parameter->shape()).subspan(first, end - first)) == 1;
}

bool is_one_gemm(const ir::Graph& graph, const ir::Node& node) {
  if (!node.is<ir::Matmul, ir::Convolution>() || !is_literal(graph[node.inputs[1]].type.shape)) {
    return false;
  }
  const auto* op = node.as<ir::Convolution>();
  if (op == nullptr) {
    return graph[node.inputs[1]].type.rank() == 2;
  }
  return op->groups == 1 && op->strides.size() <= kMaxSpatialAxes &&
         ir::product(op->input_dilations) == 1;
}

}  // namespace envoi::passes
