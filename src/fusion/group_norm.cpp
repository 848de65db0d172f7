#include "fusion/group_norm.h"

#include <algorithm>

#include "fusion/views.h"
#include "ir/bounds.h"
#include "ir/division.h"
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

/// One element of a value that is no view. Passes have moved and merged the views of the pattern,
/// so it is matched by where they lead.
struct Element {
  Element(Value start, Index place) : value(start), position(std::move(place)) {
    for (int skipped = 0; skipped < passes::kMaxSkipped && is_plain_view(value.node()); ++skipped) {
      position = source_position(value.graph(), value.node(), position);
      value = value.input(0);
    }
  }

  [[nodiscard]] bool is(ElementOp op) const { return value.node().is(op); }
  [[nodiscard]] Element operand(std::size_t which) const { return {value.input(which), position}; }

  /// Beneath the cast that widens a half type.
  [[nodiscard]] Element unwidened() const {
    const bool widens = value.node().is<ir::Cast>() && value.dtype() == DType::Float32 &&
                        ir::is_half(value.input(0).dtype());
    return widens ? operand(0) : *this;
  }

  bool operator==(const Element& other) const {
    return value.id() == other.value.id() && position == other.position;
  }

  Value value;
  Index position;
};

/// The operand of a sum as [kept, summed, kept, summed], if it has no more runs of axes than those.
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
  return run > 0 ? std::optional(shape) : std::nullopt;
}

/// The statistics of x, as they meet its element at (picture, pixel, group, channel).
class Statistics {
 public:
  /// `order` is that in which x has those four axes.
  Statistics(Value x, ir::Shape shape, const ir::Dims& order) : x_(x), shape_(std::move(shape)) {
    for (int axis = 0; axis < std::ssize(shape_); ++axis) {
      coordinates_.push_back(variable(axis, shape_[axis]));
    }
    position_ = ravel(ir::permuted(coordinates_, order), ir::permuted(shape_, order));
  }

  /// Of a value in the shape of x.
  [[nodiscard]] Element element_of(Value value) const { return {value, position_}; }

  [[nodiscard]] bool is_mean(const Element& element) const {
    const std::optional<Element> term = averaged(element);
    return term && is_x(*term);
  }

  /// If the element is 1 / sqrt(variance + epsilon).
  [[nodiscard]] std::optional<double> epsilon_in(const Element& element) const {
    if (!element.is(ElementOp::Rsqrt) || !element.operand(0).is(ElementOp::Add)) {
      return std::nullopt;
    }
    const Element sum = element.operand(0);
    return is_variance(sum.operand(0)) ? passes::number_in(sum.operand(1).value) : std::nullopt;
  }

  /// The element's value in the shape of x, if it varies along one axis of that at most.
  [[nodiscard]] std::optional<Value> spread(const Element& element) const {
    const ir::Size count = element.value.node().type.elements();
    const std::vector<Index> coordinates = unravel(position_, x_.shape());
    for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
      if (count == 1 || (count == x_.shape()[axis] && element.position == coordinates[axis])) {
        ir::Shape along(coordinates.size(), 1);
        along[axis] = count;
        return broadcast(reshape(element.value, along), x_.shape());
      }
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] bool is_x(const Element& element) const {
    return element.unwidened() == element_of(x_).unwidened();
  }

  /// What the element is the mean of, over the group.
  [[nodiscard]] std::optional<Element> averaged(const Element& element) const {
    if (!element.is(ElementOp::Divide)) {
      return std::nullopt;
    }
    const Element sum = element.operand(0);
    const bool is_own = grouped_shape(sum.value) == shape_ &&
                        sum.position == coordinates_[0] * shape_[2] + coordinates_[2];
    return is_own && passes::is_filled_with(element.operand(1).value, shape_[1] * shape_[3])
               ? std::optional(Element(sum.value.input(0), ravel(coordinates_, shape_)))
               : std::nullopt;
  }

  [[nodiscard]] bool is_variance(const Element& element) const {
    const std::optional<Element> square = averaged(element);
    if (!square || !square->is(ElementOp::Multiply) || square->operand(0) != square->operand(1)) {
      return false;
    }
    const Element distance = square->operand(0);
    return distance.is(ElementOp::Subtract) && is_x(distance.operand(0)) &&
           is_mean(distance.operand(1));
  }

  Value x_;
  ir::Shape shape_;
  std::vector<Index> coordinates_;
  Index position_;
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

/// x * scale + (bias - mean * scale), where scale is weight / sqrt(variance + epsilon). `shape` is
/// x as the kernel is to take it.
std::optional<Value> match_standardizing(const ir::Values& operands, const Statistics& statistics,
                                         const ir::Shape& shape) {
  const Value x = operands[0];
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
    return full(x.graph(), ir::make_literal(operands[1].dtype(), number), x.shape());
  };
  const auto weight = has_weight ? statistics.spread(scale.operand(1)) : filled(1);
  const auto bias = has_bias ? statistics.spread(shift.operand(1)) : filled(-0.0);
  if (!epsilon || !weight || !bias || !statistics.is_mean(scaled_mean.operand(0)) ||
      scaled_mean.operand(1) != scale) {
    return std::nullopt;
  }
  const Value norm = reshape(normalize_groups(reshape(x, shape), *epsilon), x.shape());
  return apply(ElementOp::ScaleShift, {norm, *weight, *bias});
}

/// With the channels first, a group lies in one piece, and serves as a picture of its own.
std::optional<ir::Shape> as_pictures(const ir::Shape& shape) {
  constexpr std::int64_t kPixelChannels = 8;
  // A shorter group would leave most of a block idle.
  constexpr std::int64_t kShortestGroup = 4096;
  const ir::Size length = shape[1] * shape[3];
  if (!is_multiple(length, kPixelChannels) || surely_less(length, kShortestGroup)) {
    return std::nullopt;
  }
  return ir::Shape{shape[0] * shape[2], floor_divide(length, kPixelChannels), 1, kPixelChannels};
}

std::optional<Value> match_group_norm(const ir::Values& operands, const TakesGroupNorm& takes) {
  const Value x = operands[0];
  const std::optional<ir::Shape> summed = find_grouped_shape(operands[1]);
  if (!summed || ir::product(*summed) != ir::product(x.shape())) {
    return std::nullopt;
  }
  const auto match = [&](const ir::Dims& order, const std::optional<ir::Shape>& shape) {
    return shape && takes({x.dtype(), *shape})
               ? match_standardizing(operands, Statistics(x, *summed, order), *shape)
               : std::nullopt;
  };
  const bool has_channels_last = (*summed)[2] * (*summed)[3] != 1;
  const std::optional<Value> norm = has_channels_last ? match({0, 1, 2, 3}, summed) : std::nullopt;
  return norm ? norm : match({0, 2, 3, 1}, as_pictures(*summed));
}

}  // namespace

Value normalize_groups(Value x, double epsilon) {
  const ir::Shape& shape = x.shape();
  const ir::Size length = shape[1] * shape[3];
  const Value apart = emit(ir::Permute{swapping_axes()}, {x});
  const auto filled = [&](double number) {
    return full(x.graph(), ir::make_literal(x.dtype(), number), {length});
  };
  const Value rows = reshape(apart, {shape[0], shape[2], length});
  const Value norm = emit(ir::LayerNorm{epsilon}, {rows, filled(1), filled(-0.0)});
  return emit(ir::Permute{swapping_axes()}, {reshape(norm, apart.shape())});
}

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
