#include "passes/specialize.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <unordered_map>
#include <utility>

#include "ir/infer.h"
#include "ir/literal.h"
#include "ir/rewrite.h"
#include "passes/size_values.h"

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

ir::Shape memory_shape(const SymbolicLayout& layout) {
  if (layout.strides.empty()) {
    return layout.dims;
  }
  ir::Size span = 1;
  for (std::size_t axis = 0; axis < layout.dims.size(); ++axis) {
    span = span + (layout.dims[axis] - 1) * layout.strides[axis];
  }
  return {span};
}

Value view_of_input(Value memory, const SymbolicLayout& layout) {
  if (layout.strides.empty()) {
    return memory;
  }
  Value view = emit(ir::Strided{layout.dims, layout.strides, 0}, {memory});
  for (std::int64_t axis = 0; axis < view.rank(); ++axis) {
    view = layout.runs_backward[axis] ? flip(view, axis) : view;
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

/// Indices are clamped, so an input cannot choose another. A computed one may hold a check.
bool takes_only_row(Value value) {
  return value.node().is<ir::Gather>() && value.node().inputs.size() == 2 &&
         value.input(1).node().is<ir::Input>() && value.input(1).shape() == ir::Shape{1} &&
         value.input(0).shape()[0] == 1;
}

class Specializer {
 public:
  /// `conditions` is null if `replace` gives literals.
  Specializer(std::function<void(ir::Size&)> replace, ir::Conditions* conditions)
      : replace_(std::move(replace)), conditions_(conditions) {}

  [[nodiscard]] ir::Graph run(const ir::Graph& graph,
                              std::span<const SymbolicLayout> inputs) const {
    return rewrite(graph, [&](ir::Graph& result, ir::ValueId old, const Values& operands) {
      if (old >= graph.input_count()) {
        return add(result, graph[old].op, operands);
      }
      // All the inputs come before the views of any.
      while (result.input_count() < graph.input_count()) {
        const ir::ValueId next = result.input_count();
        assume_valid(
            {result, result.add(ir::Input{graph[next].type.dtype, memory_shape(inputs[next])})});
      }
      const Value memory(result, old);
      const Value input = is_empty(memory) ? zeros(result, memory.dtype(), memory.shape())
                                           : view_of_input(memory, inputs[old]);
      assume_valid(input);
      const ir::Shape& declared = graph[old].type.shape;
      return input.shape().size() == declared.size() ? input
                                                     : add(result, ir::Reshape{declared}, {input});
    });
  }

 private:
  void assume_valid(Value value) const {
    if (conditions_ == nullptr) {
      return;
    }
    for (std::int64_t axis = 0; value.node().is<ir::Broadcast>() && axis < value.rank(); ++axis) {
      const ir::Size& from = value.graph()[value.node().inputs[0]].type.shape[axis];
      if (from != 1 && !conditions_->assume_equal(from, value.shape()[axis])) {
        throw ir::NotLiteral(from);
      }
    }
    assume_rule_holds(value.graph(), value.node(), *conditions_);
  }

  /// An axis that is empty in the example stays so, which fixes less than its symbols would.
  [[nodiscard]] Value with_literal_zeros(Value result, const Values& inputs) const {
    for (const ir::Size& length : result.shape()) {
      if (!length.is_literal() && conditions_->assume_equal(length, 0)) {
        ir::Op op = result.node().op;
        for_each_size(op, [&](ir::Size& size) { size = size == length ? 0 : size; });
        return emit(result.graph(), std::move(op), inputs);
      }
    }
    return result;
  }

  /// A check of sizes alone becomes a condition, and costs no kernel.
  [[nodiscard]] bool assume_passes(const ir::Check& check, Value condition) const {
    const std::optional<ir::Size> holds =
        conditions_ != nullptr ? as_size(condition) : std::nullopt;
    if (holds && !conditions_->assume_at_most(1, *holds)) {
      throw InputError(check.message);
    }
    return holds.has_value();
  }

  Value add(ir::Graph& graph, ir::Op op, const Values& inputs) const {
    for_each_size(op, replace_);
    const auto* size = std::get_if<ir::SizeValue>(&op);
    if (size != nullptr && size->size.is_literal()) {
      return emit(graph, ir::make_integer_literal(DType::Int64, size->size.value()));
    }
    const Value result = with_literal_zeros(emit(graph, std::move(op), inputs), inputs);
    assume_valid(result);
    if (is_empty(result)) {
      return zeros(graph, result.dtype(), result.shape());
    }
    if (std::ranges::any_of(inputs, is_empty)) {
      return without_empty_operands(result, inputs);
    }
    if (const auto* check = result.node().as<ir::Check>();
        check && assume_passes(*check, inputs[1])) {
      return inputs[0];
    }
    if (takes_only_row(result)) {
      return inputs[0];
    }
    const bool changes_only_shape = result.node().is<ir::Reshape, ir::Broadcast, ir::Pad>();
    return changes_only_shape && result.shape() == inputs[0].shape() ? inputs[0] : result;
  }

  std::function<void(ir::Size&)> replace_;
  ir::Conditions* conditions_;
};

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
  std::vector<SymbolicLayout> layouts;
  for (const Layout& input : inputs) {
    layouts.push_back({ir::to_shape(input.dims)});
    for (const std::int64_t stride : input.strides) {
      layouts.back().strides.emplace_back(std::abs(stride));
      layouts.back().runs_backward.push_back(stride < 0);
    }
  }
  const auto evaluate = [&](ir::Size& size) { size = size.evaluate(bindings); };
  return Specializer(evaluate, nullptr).run(graph, layouts);
}

ir::Graph specialize(const ir::Graph& graph, std::span<const ir::Size> symbols,
                     std::span<const SymbolicLayout> inputs, ir::Conditions& conditions) {
  std::unordered_map<ir::Size, ir::Size, ir::SizeHash> known;
  const auto replace = [&](ir::Size& size) {
    const auto [entry, is_new] = known.try_emplace(size);
    if (is_new) {
      entry->second =
          substitute(size, [&](const ir::Size& old) { return symbols[old.symbol_id()]; });
    }
    size = entry->second;
  };
  return Specializer(replace, &conditions).run(graph, inputs);
}

}  // namespace envoi::passes
