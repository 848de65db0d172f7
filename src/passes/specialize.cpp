#include "passes/specialize.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "ir/literal.h"
#include "ir/rewrite.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::Values;

bool is_empty(Value value) {
  return std::ranges::find(value.shape(), ir::Size(0)) != value.shape().end();
}

Value zeros(ir::Graph& graph, DType dtype, const ir::Shape& shape) {
  return full(graph, ir::Literal{dtype, 0}, shape);
}

Value view_of_input(Value memory, const Layout& layout) {
  if (layout.is_dense()) {
    return memory;
  }
  ir::Shape strides;
  for (const std::int64_t stride : layout.strides) {
    strides.emplace_back(std::abs(stride));
  }
  Value view = emit(ir::Strided{ir::to_shape(layout.dims), strides, 0}, {memory});
  for (std::int64_t axis = 0; axis < view.rank(); ++axis) {
    if (layout.strides[axis] < 0) {
      view = slice(view, axis, layout.dims[axis] - 1, layout.dims[axis], -1);
    }
  }
  return view;
}

/// With no features, every score is 0, as it is with one feature that is 0.
Value attention_without_features(const ir::Attention& op, Values inputs) {
  for (Value& operand : std::span(inputs).first(2)) {
    ir::Shape shape = operand.shape();
    shape.back() = 1;
    operand = zeros(operand.graph(), operand.dtype(), shape);
  }
  return emit(ir::Attention{1, op.causal, op.zero_masked_rows, op.wide_weights}, inputs);
}

/// What a result that has elements is, when one of its operands has none.
Value without_empty_operands(Value result, Values inputs) {
  const ir::Node& node = result.node();
  ir::Graph& graph = result.graph();
  if (const auto* reduce = node.as<ir::Reduce>()) {
    return full(graph, identity_of(reduce->kind, result.dtype()), result.shape());
  }
  if (const auto* pool = node.as<ir::Pool>()) {
    return full(graph, identity_of(pool->kind, result.dtype()), result.shape());
  }
  if (node.is<ir::Pad>()) {
    return broadcast(inputs[1], result.shape());
  }
  if (node.is<ir::Scatter>()) {
    return inputs[0];
  }
  if (node.is<ir::Concat>()) {
    std::erase_if(inputs, is_empty);
    return inputs.size() == 1 ? inputs[0] : emit(node.op, inputs);
  }
  if (node.is<ir::Attention>() && !is_empty(inputs[2])) {
    return attention_without_features(*node.as<ir::Attention>(), inputs);
  }
  return zeros(graph, result.dtype(), result.shape());
}

Value specialize_node(ir::Graph& graph, ir::Op op, const Values& inputs,
                      const ir::Bindings& bindings) {
  for_each_size(op, [&](ir::Size& size) { size = size.evaluate(bindings); });
  if (const auto* size = std::get_if<ir::SizeValue>(&op)) {
    return emit(graph, ir::make_integer_literal(DType::Int64, size->size.value()));
  }
  const Value result = emit(graph, std::move(op), inputs);
  if (is_empty(result)) {
    return zeros(graph, result.dtype(), result.shape());
  }
  if (std::ranges::any_of(inputs, is_empty)) {
    return without_empty_operands(result, inputs);
  }
  const bool changes_only_shape = result.node().is<ir::Reshape, ir::Broadcast, ir::Pad>();
  return changes_only_shape && result.shape() == inputs[0].shape() ? inputs[0] : result;
}

}  // namespace

Layout Layout::of(const ir::Dims& dims, const ir::Dims& strides) {
  Layout layout{dims, {}};
  if (strides.empty() || ir::product(dims) == 0) {
    return layout;
  }
  const ir::Dims dense = ir::row_major_strides(dims);
  layout.strides = strides;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] == 1) {
      layout.strides[axis] = dense[axis];
    }
  }
  if (layout.strides == dense) {
    layout.strides.clear();
  }
  return layout;
}

std::int64_t Layout::span() const {
  if (is_dense()) {
    return ir::product(dims);
  }
  ir::Size span = 1;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    const ir::Size reach = ir::Size(dims[axis] - 1) * strides[axis];
    span = span + maximum(reach, reach * -1);
  }
  return span.value();
}

std::int64_t Layout::origin() const {
  std::int64_t origin = 0;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    origin -= (dims[axis] - 1) * std::min<std::int64_t>(strides[axis], 0);
  }
  return origin;
}

ir::Graph specialize(const ir::Graph& graph, const ir::Bindings& bindings,
                     std::span<const Layout> inputs) {
  return rewrite(graph, [&](ir::Graph& result, ir::ValueId old, const Values& operands) {
    if (old >= graph.input_count()) {
      return specialize_node(result, graph[old].op, operands, bindings);
    }
    // All the inputs come before the views of any.
    while (result.input_count() < graph.input_count()) {
      const Layout& layout = inputs[result.input_count()];
      const ir::Shape shape =
          layout.is_dense() ? ir::to_shape(layout.dims) : ir::Shape{layout.span()};
      result.add(ir::Input{graph[result.input_count()].type.dtype, shape});
    }
    const Value memory(result, old);
    const Value input = is_empty(memory) ? zeros(result, memory.dtype(), memory.shape())
                                         : view_of_input(memory, inputs[old]);
    const ir::Shape& declared = graph[old].type.shape;
    return input.shape().size() == declared.size()
               ? input
               : specialize_node(result, ir::Reshape{declared}, {input}, bindings);
  });
}

}  // namespace envoi::passes
