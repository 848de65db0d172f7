#include "generation/batching.h"

#include <algorithm>

#include "generation/token_graph.h"
#include "passes/matching.h"

namespace envoi::generation {
namespace {

using ir::Value;

ir::Shape prefixed(const ir::Size& first, ir::Shape shape) {
  shape.insert(shape.begin(), first);
  return shape;
}

ir::Dims shifted(ir::Dims axes) {
  for (std::int64_t& axis : axes) {
    ++axis;
  }
  return axes;
}

/// A rule for each operator that has an operand with rows. Any other is refused.
class Rules {
 public:
  Rules(const ir::Node& node, const std::vector<Batched>& operands, const ir::Size& rows)
      : node_(node), operands_(operands), rows_(rows) {}

  Value operator()(const ir::Elementwise& op) const { return emit(op, all()); }
  Value operator()(const ir::Cast& op) const { return emit(op, all()); }
  Value operator()(const ir::Bitcast& op) const { return emit(op, all()); }
  Value operator()(const ir::Dequantize& op) const { return emit(op, all()); }
  Value operator()(const ir::Softmax& op) const { return emit(op, all()); }
  Value operator()(const ir::Scan& op) const { return emit(op, all()); }
  Value operator()(const ir::ArgSort& op) const { return emit(op, all()); }
  Value operator()(const ir::TopK& op) const { return emit(op, all()); }
  Value operator()(const ir::LayerNorm& op) const { return emit(op, first_alone()); }
  Value operator()(const ir::RmsNorm& op) const { return emit(op, first_alone()); }
  Value operator()(const ir::QuantizedMatmul& op) const { return emit(op, first_alone()); }
  Value operator()(const ir::Concat& op) const { return emit(ir::Concat{op.axis + 1}, all()); }

  Value operator()(const ir::Reshape& /*op*/) const { return reshaped(); }

  Value operator()(const ir::Broadcast& op) const {
    return broadcast(operands_[0].value, prefixed(rows_, op.shape));
  }

  Value operator()(const ir::Permute& op) const {
    ir::Dims moved = op.axes;
    std::erase_if(moved, [&](std::int64_t axis) { return first().shape()[axis + 1] == 1; });
    if (std::ranges::is_sorted(moved)) {
      return reshaped();
    }
    ir::Dims axes = shifted(op.axes);
    axes.insert(axes.begin(), 0);
    return permute(first(), axes);
  }

  Value operator()(ir::Slice op) const {
    ++op.axis;
    return emit(op, all());
  }

  Value operator()(const ir::Roll& op) const {
    return emit(ir::Roll{op.axis + 1, op.shift}, all());
  }

  Value operator()(const ir::Pad& op) const {
    return emit(ir::Pad{prefixed(0, op.before), prefixed(0, op.after)}, first_alone());
  }

  Value operator()(const ir::Reduce& op) const {
    return emit(ir::Reduce{op.kind, shifted(op.axes)}, all());
  }

  Value operator()(const ir::Matmul& op) const {
    const Batched& right = operands_[1];
    if (!right.has_rows && right.value.rank() == 2) {
      return emit(op, first_alone());
    }
    const ir::Values both = all();
    return both[0].rank() == both[1].rank() ? emit(op, both) : refuse();
  }

  Value operator()(const ir::Gather& op) const {
    ir::Values inputs = {first()};
    for (const Batched& index : std::span(operands_).subspan(1)) {
      inputs.push_back(with_rows(index, rows_));
    }
    if (operands_[0].has_rows) {
      inputs.insert(inputs.begin() + 1, coordinates(first().graph(), inputs[1].shape(), 0));
    }
    return emit(op, inputs);
  }

  Value operator()(const ir::Scatter& op) const {
    ir::Values inputs = all();
    inputs.insert(inputs.begin() + 2, coordinates(first().graph(), inputs[2].shape(), 0));
    return emit(op, inputs);
  }

  Value operator()(const ir::GatherMatmul& op) const {
    ir::Values inputs = {with_rows(operands_[0], rows_)};
    for (const Batched& part : std::span(operands_).subspan(1, operands_.size() - 2)) {
      inputs.push_back(part.has_rows ? refuse() : part.value);
    }
    inputs.push_back(with_rows(operands_.back(), rows_));
    return emit(op, inputs);
  }

  Value operator()(const auto& /*op*/) const { return refuse(); }

 private:
  [[nodiscard]] Value first() const { return operands_[0].value; }

  [[nodiscard]] Value reshaped() const {
    return passes::reshape_once(first(), prefixed(rows_, node_.type.shape));
  }

  [[nodiscard]] ir::Values all() const {
    ir::Values values;
    for (const Batched& operand : operands_) {
      values.push_back(with_rows(operand, rows_));
    }
    return values;
  }

  /// For an operator whose other operands the rows must share.
  [[nodiscard]] ir::Values first_alone() const {
    ir::Values values = {first()};
    for (const Batched& operand : std::span(operands_).subspan(1)) {
      values.push_back(operand.has_rows ? refuse() : operand.value);
    }
    return values;
  }

  [[noreturn]] Value refuse() const {
    throw NotPageable(ir::text("its ", op_name(node_.op), " cannot take a batch of tokens"));
  }

  const ir::Node& node_;
  const std::vector<Batched>& operands_;
  const ir::Size& rows_;
};

}  // namespace

Value with_rows(const Batched& operand, const ir::Size& rows) {
  if (operand.has_rows) {
    return operand.value;
  }
  // Patterns expect one broadcast of one reshape.
  const Value source = passes::beneath<ir::Broadcast>(operand.value);
  return broadcast(passes::reshape_once(source, prefixed(1, source.shape())),
                   prefixed(rows, operand.value.shape()));
}

Batched batch_node(ir::Graph& graph, const ir::Node& node, const std::vector<Batched>& operands,
                   const ir::Size& rows) {
  if (std::ranges::any_of(operands, &Batched::has_rows)) {
    return {std::visit(Rules(node, operands, rows), node.op), true};
  }
  ir::Values shared;
  for (const Batched& operand : operands) {
    shared.push_back(operand.value);
  }
  return {emit(graph, node.op, shared), false};
}

}  // namespace envoi::generation
