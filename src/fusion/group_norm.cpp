#include "fusion/group_norm.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "fusion/views.h"
#include "ir/literal.h"
#include "ir/rewrite.h"
#include "passes/matching.h"

namespace envoi::fusion {
namespace {

using ir::ElementOp;
using ir::Value;

/// Swaps the pixels and the groups, in either direction.
ir::Dims swapping_axes() {
  return {0, 2, 1, 3};
}

bool swaps(const ir::Node& node) {
  return node.is<ir::Permute>() && node.as<ir::Permute>()->axes == swapping_axes();
}

/// One element of a value that is no view. Passes have moved and merged the views of the pattern, so
/// it is matched by where they lead.
struct Element {
  Element(Value start, Index place) : value(start), position(std::move(place)) {
    for (int skipped = 0; skipped < passes::kMaxSkipped && is_plain_view(value.node()); ++skipped) {
      position = source_position(value.graph(), value.node(), position);
      value = value.input(0);
    }
  }

  [[nodiscard]] bool is(ElementOp op) const { return value.node().is(op); }
  [[nodiscard]] Element operand(std::size_t which) const { return {value.input(which), position}; }

  bool operator==(const Element& other) const {
    return value.id() == other.value.id() && position == other.position;
  }

  Value value;
  Index position;
};

/// Beneath reshapes, and the cast that widens a half type.
Value source_of(Value x) {
  x = passes::beneath<ir::Reshape>(x);
  const bool widens = x.node().is<ir::Cast>() && x.dtype() == DType::Float32 &&
                      ir::is_half(x.input(0).dtype());
  return widens ? passes::beneath<ir::Reshape>(x.input(0)) : x;
}

/// The operand of a sum as [kept, summed, kept, summed], if it has those and only those runs of axes.
/// The first and the last may be empty.
std::optional<ir::Shape> grouped_shape(Value sum) {
  const auto* op = sum.node().as<ir::Reduce>();
  if (op == nullptr || op->kind != ir::Reduction::Sum) {
    return std::nullopt;
  }
  ir::Shape shape(4, 1);
  std::size_t run = 0;
  for (std::int64_t axis = 0; axis < sum.rank(); ++axis) {
    run += std::ranges::binary_search(op->axes, axis) == (run % 2 == 0) ? 1 : 0;
    if (run == shape.size()) {
      return std::nullopt;
    }
    shape[run] = shape[run] * sum.input(0).shape()[axis];
  }
  return run >= 2 ? std::optional(shape) : std::nullopt;
}

/// The statistics of x, as they meet its element at (picture, pixel, group, channel).
class Statistics {
 public:
  Statistics(Value x, ir::Shape shape) : x_(source_of(x)), shape_(std::move(shape)) {
    for (int axis = 0; axis < std::ssize(shape_); ++axis) {
      coordinates_.push_back(variable(axis, shape_[axis]));
    }
  }

  [[nodiscard]] Element element_of(Value value) const {
    return {value, ravel(coordinates_, shape_)};
  }

  [[nodiscard]] bool is_mean(const Element& element) const {
    const std::optional<Value> terms = averaged(element);
    return terms && source_of(*terms).id() == x_.id();
  }

  /// If the element is 1 / sqrt(variance + epsilon).
  [[nodiscard]] std::optional<double> epsilon_in(const Element& element) const {
    if (!element.is(ElementOp::Rsqrt) || !element.operand(0).is(ElementOp::Add)) {
      return std::nullopt;
    }
    const Element sum = element.operand(0);
    return is_variance(sum.operand(0)) ? passes::number_in(sum.operand(1).value) : std::nullopt;
  }

  /// The element's value in the shape [pictures, pixels, groups, channels], if it has one for each
  /// channel or one for all.
  [[nodiscard]] std::optional<Value> along_channels(const Element& element) const {
    const ir::Size count = element.value.node().type.elements();
    if (count == 1) {
      return broadcast(reshape(element.value, {1}), shape_);
    }
    if (count != shape_[2] * shape_[3] ||
        element.position != coordinates_[2] * shape_[3] + coordinates_[3]) {
      return std::nullopt;
    }
    return broadcast(reshape(element.value, {shape_[2], shape_[3]}), shape_);
  }

 private:
  /// What the element is the mean of, over the group.
  [[nodiscard]] std::optional<Value> averaged(const Element& element) const {
    if (!element.is(ElementOp::Divide)) {
      return std::nullopt;
    }
    const Element sum = element.operand(0);
    const bool is_own = grouped_shape(sum.value) == shape_ &&
                        sum.position == coordinates_[0] * shape_[2] + coordinates_[2];
    return is_own && passes::is_filled_with(element.operand(1).value, shape_[1] * shape_[3])
               ? std::optional(sum.value.input(0))
               : std::nullopt;
  }

  [[nodiscard]] bool is_variance(const Element& element) const {
    const std::optional<Value> squares = averaged(element);
    if (!squares || !squares->node().is(ElementOp::Multiply) ||
        squares->input(0).id() != squares->input(1).id()) {
      return false;
    }
    const Value distance = squares->input(0);
    return distance.node().is(ElementOp::Subtract) &&
           source_of(distance.input(0)).id() == x_.id() && is_mean(element_of(distance.input(1)));
  }

  Value x_;
  ir::Shape shape_;
  std::vector<Index> coordinates_;
};

/// The shape of the sum that a scale comes from, through first operands.
std::optional<ir::Shape> find_grouped_shape(Value scale) {
  for (int skipped = 0; skipped < passes::kMaxSkipped; ++skipped) {
    if (!is_plain_view(scale.node()) && !scale.node().is<ir::Elementwise>()) {
      break;
    }
    scale = scale.input(0);
  }
  return grouped_shape(scale);
}

Value normalize_groups(Value x, const ir::Shape& shape, double epsilon) {
  const ir::Size length = shape[1] * shape[3];
  const Value apart = emit(ir::Permute{swapping_axes()}, {reshape(x, shape)});
  const auto filled = [&](double number) {
    return full(x.graph(), ir::make_literal(x.dtype(), number), {length});
  };
  const Value rows = reshape(apart, {shape[0], shape[2], length});
  const Value norm = emit(ir::LayerNorm{epsilon}, {rows, filled(1), filled(-0.0)});
  return emit(ir::Permute{swapping_axes()}, {reshape(norm, apart.shape())});
}

/// x * scale + (bias - mean * scale), where scale is weight / sqrt(variance + epsilon).
std::optional<Value> match_group_norm(const ir::Values& operands, const TakesGroupNorm& takes) {
  const Value x = operands[0];
  const std::optional<ir::Shape> shape = find_grouped_shape(operands[1]);
  if (!shape || ir::product(*shape) != ir::product(x.shape()) || !takes({x.dtype(), *shape})) {
    return std::nullopt;
  }
  const Statistics statistics(x, *shape);
  const Element scale = statistics.element_of(operands[1]);
  const Element shift = statistics.element_of(operands[2]);
  const bool has_weight = scale.is(ElementOp::Multiply);
  const bool has_bias = shift.is(ElementOp::Add);
  const Element negated = has_bias ? shift.operand(0) : shift;
  if (!negated.is(ElementOp::Negate) || !negated.operand(0).is(ElementOp::Multiply)) {
    return std::nullopt;
  }
  const Element scaled_mean = negated.operand(0);
  const std::optional<double> epsilon =
      statistics.epsilon_in(has_weight ? scale.operand(0) : scale);
  const auto filled = [&](double number) {
    return full(x.graph(), ir::make_literal(operands[1].dtype(), number), *shape);
  };
  const auto weight = has_weight ? statistics.along_channels(scale.operand(1)) : filled(1);
  const auto bias = has_bias ? statistics.along_channels(shift.operand(1)) : filled(-0.0);
  if (!epsilon || !weight || !bias || !statistics.is_mean(scaled_mean.operand(0)) ||
      scaled_mean.operand(1) != scale) {
    return std::nullopt;
  }
  const Value norm = normalize_groups(x, *shape, *epsilon);
  return reshape(apply(ElementOp::ScaleShift, {norm, *weight, *bias}), x.shape());
}

}  // namespace

ir::Graph recognize_group_norms(const ir::Graph& graph, const TakesGroupNorm& takes) {
  const auto scales = [](const ir::Node& node) { return node.is(ElementOp::ScaleShift); };
  const auto reduces = [](const ir::Node& node) { return node.is<ir::Reduce>(); };
  if (std::ranges::none_of(graph, scales) || std::ranges::none_of(graph, reduces)) {
    return graph;
  }
  return rewrite(graph, [&](ir::Graph& /*result*/, ir::ValueId old, const ir::Values& inputs) {
    return scales(graph[old]) ? match_group_norm(inputs, takes) : std::nullopt;
  });
}

std::optional<ir::ValueId> find_grouping_view(const ir::Graph& graph, const ir::Node& node) {
  const auto is_filled = [&](std::size_t position, double number) {
    const auto* literal = graph[skip_plain_views(graph, node.inputs[position])].as<ir::Literal>();
    return literal != nullptr && literal->bits == ir::make_literal(literal->dtype, number).bits;
  };
  if (!node.is<ir::LayerNorm>() || !is_filled(1, 1) || !is_filled(2, -0.0)) {
    return std::nullopt;
  }
  const ir::ValueId view = skip_reshapes(graph, node.inputs[0]);
  const ir::Shape& shape = graph[view].type.shape;
  return swaps(graph[view]) && node.type.shape.back() == shape[2] * shape[3] ? std::optional(view)
                                                                             : std::nullopt;
}

bool ends_group_norm(const ir::Graph& graph, const ir::Node& node) {
  if (!swaps(node)) {
    return false;
  }
  const std::optional<ir::ValueId> view =
      find_grouping_view(graph, graph[skip_reshapes(graph, node.inputs[0])]);
  return view && graph[*view].type.shape == graph[node.inputs[0]].type.shape;
}

}  // namespace envoi::fusion
