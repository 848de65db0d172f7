#include <algorithm>
#include <map>
#include <numeric>

#include "ir/literal.h"
#include "ir/rewrite.h"
#include "passes/constness.h"
#include "passes/optimize.h"

// The polyphase form of a transposed convolution. With a stride of `period`, input i and tap t meet
// at output i * period + t * dilation, so each output sees only the taps of one phase. The phases
// become the channels of plain convolutions, whose results are interleaved.
namespace envoi::passes {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;

/// Each axis may double the number of convolutions.
constexpr std::size_t kMostSpatialAxes = 3;

std::optional<std::size_t> find_spread_axis(const ir::Convolution& op, const Shape& weight) {
  for (std::size_t axis = 0; axis < op.strides.size(); ++axis) {
    const Size& taps = weight[axis + 1];
    if (op.input_dilations[axis] > 1 && op.strides[axis] == 1 && taps.is_literal() &&
        op.before[axis].is_literal() &&
        op.before[axis].value() <= (taps.value() - 1) * op.dilations[axis]) {
      return axis;
    }
  }
  return std::nullopt;
}

/// A vector that is added to the channels.
using Bias = std::optional<Value>;

Value convolve(const ir::Convolution& op, Value x, Value weight, const Bias& bias);

/// `shape` with `sizes` in the place of one axis.
Shape replaced(Shape shape, std::int64_t axis, const Shape& sizes) {
  shape.insert(shape.erase(shape.begin() + axis), sizes.begin(), sizes.end());
  return shape;
}

Value move_axis(Value x, std::int64_t from, std::int64_t to) {
  ir::Dims axes = ir::identity_axes(x.rank());
  axes.erase(axes.begin() + from);
  axes.insert(axes.begin() + to, from);
  return permute(x, axes);
}

/// One spatial axis of one transposed convolution.
class Phases {
 public:
  Phases(ir::Convolution op, std::size_t spatial, Value x, Value weight, const Bias& bias)
      : op_(std::move(op)),
        spatial_(spatial),
        axis_(static_cast<std::int64_t>(spatial) + 1),
        x_(x),
        weight_(weight),
        bias_(bias),
        shape_(emit(op_, {x, weight}).shape()),
        period_(op_.input_dilations[spatial]),
        dilation_(op_.dilations[spatial]),
        taps_(weight.shape()[axis_].value()),
        cycle_(period_ / std::gcd(period_, dilation_)),
        start_((taps_ - 1) * dilation_ - op_.before[spatial]),
        periods_(maximum(floor_divide(start_ + shape_[axis_] + period_ - 1, period_),
                         x.shape()[axis_])) {}

  [[nodiscard]] Value result() const {
    // The first phases have one tap more than the others.
    const std::int64_t longer = taps_ % cycle_;
    ir::Values parts;
    if (longer > 0) {
      parts.push_back(compute(0, longer, taps_ / cycle_ + 1));
    }
    if (taps_ >= cycle_) {
      parts.push_back(compute(longer, cycle_ - longer, taps_ / cycle_));
    }
    if (dilation_ > 1) {
      parts.push_back(without_taps(1));
      return look_up(concat(parts, axis_ + 1));
    }
    if (taps_ < cycle_) {
      parts.push_back(without_taps(cycle_ - taps_));
    }
    const Shape uncropped = replaced(shape_, axis_, {periods_ * period_});
    return slice(reshape(concat(parts, axis_ + 1), uncropped), axis_, start_, shape_[axis_]);
  }

 private:
  /// So many phases from `first` on, of `count` taps each, with an axis for them after `axis_`.
  [[nodiscard]] Value compute(std::int64_t first, std::int64_t phases, std::int64_t count) const {
    const Size outputs = floor_divide(shape_.back(), op_.groups);
    // The stored taps are mirrored, so the last one is the first of phase 0.
    const Shape dense = row_major_strides(weight_.shape());
    const std::int64_t lowest = taps_ - first - phases - cycle_ * (count - 1);
    const ir::Strided by_phase{
        replaced(replaced(weight_.shape(), axis_, {count}), 0, {op_.groups, phases, outputs}),
        replaced(replaced(dense, axis_, {dense[axis_] * cycle_}), 0,
                 {dense[0] * outputs, dense[axis_], dense[0]}),
        dense[axis_] * lowest};
    Shape filters = replaced(weight_.shape(), axis_, {count});
    filters[0] = shape_.back() * phases;

    ir::Convolution plain = op_;
    plain.input_dilations[spatial_] = 1;
    plain.dilations[spatial_] = dilation_ * cycle_ / period_;
    plain.before[spatial_] = (count - 1) * plain.dilations[spatial_];
    plain.after[spatial_] = periods_ - x_.shape()[axis_];
    Bias biases = bias_;
    if (bias_) {
      const Value grouped = reshape(*bias_, {op_.groups, 1, outputs});
      biases = reshape(broadcast(grouped, {op_.groups, phases, outputs}), {filters[0]});
    }
    const Value all =
        convolve(plain, x_, reshape(flip(emit(by_phase, {weight_}), 1), filters), biases);
    const std::int64_t channels = all.rank() - 1;
    const Value apart =
        reshape(all, replaced(all.shape(), channels, {op_.groups, phases, outputs}));
    return reshape(move_axis(apart, channels + 1, axis_ + 1),
                   replaced(shape_, axis_, {periods_, phases}));
  }

  [[nodiscard]] Value without_taps(std::int64_t phases) const {
    const Shape shape = replaced(shape_, axis_, {periods_, phases});
    return bias_ ? broadcast(*bias_, shape) : full(x_.graph(), ir::Literal{x_.dtype(), 0}, shape);
  }

  /// With a dilation, phase p starts at output p * dilation, which may be several periods in. The
  /// last of `phases` serves the outputs that no tap reaches.
  [[nodiscard]] Value look_up(Value phases) const {
    ir::Graph& graph = x_.graph();
    const std::int64_t count = std::min(taps_, cycle_);
    const auto number = [&](std::int64_t value, Value like) {
      return full(graph, ir::make_integer_literal(DType::Int64, value), like.shape());
    };
    const auto periods_in = [&](Value place) {
      return apply(ir::ElementOp::RawQuotient, {place, number(period_, place)});
    };
    const auto within_period = [&](Value place) {
      return place - periods_in(place) * number(period_, place);
    };
    const Value phase = emit(graph, ir::Iota{count});
    const Value phase_at =
        emit(ir::Scatter{}, {number(count, emit(graph, ir::Iota{period_})), phase,
                             within_period(phase * number(dilation_, phase))});
    Value place = emit(graph, ir::Iota{shape_[axis_]});
    place = place + number(start_.value(), place);
    const Value found = emit(ir::Gather{}, {phase_at, within_period(place)});
    const Value distance = place - found * number(dilation_, place);
    const Value chosen = select(distance < number(0, place), number(count, place), found);
    const Value leading = move_axis(move_axis(phases, axis_, 0), axis_ + 1, 1);
    return move_axis(emit(ir::Gather{}, {leading, periods_in(distance), chosen}), 0, axis_);
  }

  ir::Convolution op_;
  std::size_t spatial_;
  std::int64_t axis_;
  Value x_;
  Value weight_;
  Bias bias_;
  /// Of the result.
  Shape shape_;
  std::int64_t period_;
  std::int64_t dilation_;
  std::int64_t taps_;
  /// Taps that are so far apart have the same phase.
  std::int64_t cycle_;
  /// Where the result starts among all the outputs that a tap reaches.
  Size start_;
  Size periods_;
};

Value convolve(const ir::Convolution& op, Value x, Value weight, const Bias& bias) {
  if (const std::optional<std::size_t> axis = find_spread_axis(op, weight.shape())) {
    return Phases(op, *axis, x, weight, bias).result();
  }
  const Value whole = emit(op, {x, weight});
  return bias ? whole + broadcast(*bias, whole.shape()) : whole;
}

}  // namespace

ir::Graph split_phases(const ir::Graph& graph) {
  const auto can_split = [&](const ir::Node& node) {
    const auto* op = node.as<ir::Convolution>();
    return op != nullptr && op->strides.size() <= kMostSpatialAxes &&
           find_spread_axis(*op, graph[node.inputs[1]].type.shape);
  };
  if (std::none_of(graph.begin(), graph.end(), can_split)) {
    return graph;
  }
  // The phases are stored before they are interleaved, and a half type is rounded there. So a
  // convolution that meets a bias is split at that sum, and takes the bias in.
  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> is_biased(graph.size());
  for (const ir::Node& node : graph) {
    if (node.is(ir::ElementOp::Add) && can_split(graph[node.inputs[0]]) &&
        uses[node.inputs[0]] == 1 && repeated_vector(graph, node.inputs[1])) {
      is_biased[node.inputs[0]] = true;
    }
  }
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const ir::Values& inputs) -> std::optional<Value> {
    const ir::Node& node = graph[old];
    if (can_split(node) && !is_biased[old]) {
      return convolve(*node.as<ir::Convolution>(), inputs[0], inputs[1], std::nullopt);
    }
    if (node.inputs.empty() || !is_biased[node.inputs[0]]) {
      return std::nullopt;
    }
    const Value product = inputs[0];
    const Value addend = graph[node.inputs[1]].is<ir::Broadcast>() ? inputs[1].input(0) : inputs[1];
    return convolve(*product.node().as<ir::Convolution>(), product.input(0), product.input(1),
                    reshape(addend, {product.shape().back()}));
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::passes
