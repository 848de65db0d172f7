#include <algorithm>
#include <map>

#include "ir/rewrite.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;

/// The work grows with the number of phases, which a file could make as large as it likes.
constexpr std::int64_t kMostPhases = 16;
constexpr std::size_t kMostSpatialAxes = 3;

/// A spatial axis along which every phase has a tap.
std::optional<std::size_t> find_spread_axis(const ir::Convolution& op, const Shape& weight) {
  for (std::size_t axis = 0; axis < op.strides.size(); ++axis) {
    const std::int64_t phases = op.input_dilations[axis];
    const Size& taps = weight[axis + 1];
    if (phases > 1 && phases <= kMostPhases && op.strides[axis] == 1 && op.dilations[axis] == 1 &&
        taps.is_literal() && taps.value() >= phases && op.before[axis].is_literal() &&
        op.before[axis].value() < taps.value()) {
      return axis;
    }
  }
  return std::nullopt;
}

/// A vector that is added to the channels.
using Bias = std::optional<Value>;

Value convolve(const ir::Convolution& op, Value x, Value weight, const Bias& bias);

/// Output `period * q + phase` of the uncropped result meets only every `period`th tap, on the
/// inputs up to q. Phases with equally many taps become the channels of one plain convolution.
Value convolve_by_phases(ir::Convolution op, std::size_t spatial, Value x, Value weight,
                         const Bias& bias, const Shape& shape) {
  const auto axis = static_cast<std::int64_t>(spatial) + 1;
  const std::int64_t period = op.input_dilations[spatial];
  const std::int64_t taps = weight.shape()[axis].value();
  const Size start = taps - 1 - op.before[spatial];
  const Size periods =
      maximum(floor_divide(start + shape[axis] + period - 1, period), x.shape()[axis]);
  op.input_dilations[spatial] = 1;
  op.after[spatial] = periods - x.shape()[axis];

  ir::Values parts;
  for (std::int64_t phase = 0; phase < period;) {
    const std::int64_t end = phase < taps % period ? taps % period : period;
    const std::int64_t count = (taps - phase + period - 1) / period;
    Shape by_phase = shape;
    by_phase[axis] = periods;
    by_phase.insert(by_phase.end() - 1, end - phase);
    ir::Values filters;
    for (; phase < end; ++phase) {
      filters.push_back(
          slice(weight, axis, taps - 1 - phase - period * (count - 1), count, period));
    }
    op.before[spatial] = count - 1;
    const Bias biases = bias ? Bias(emit(ir::Concat{0}, ir::Values(filters.size(), *bias))) : bias;
    parts.push_back(reshape(convolve(op, x, emit(ir::Concat{0}, filters), biases), by_phase));
  }

  ir::Dims axes = ir::identity_axes(shape.size() + 1);
  std::rotate(axes.begin() + axis + 1, axes.end() - 2, axes.end() - 1);
  Shape uncropped = shape;
  uncropped[axis] = periods * period;
  const Value all = permute(emit(ir::Concat{x.rank() - 1}, parts), axes);
  return slice(reshape(all, uncropped), axis, start, shape[axis]);
}

Value convolve(const ir::Convolution& op, Value x, Value weight, const Bias& bias) {
  const Value whole = emit(op, {x, weight});
  if (const std::optional<std::size_t> axis = find_spread_axis(op, weight.shape())) {
    return convolve_by_phases(op, *axis, x, weight, bias, whole.shape());
  }
  return bias ? whole + broadcast(*bias, whole.shape()) : whole;
}

/// The vector that `addend` repeats, if it varies along the channels alone.
Bias as_bias(Value addend) {
  const Size channels = addend.shape().back();
  const Value source = addend.node().is<ir::Broadcast>() ? addend.input(0) : addend;
  const bool is_vector =
      source.shape().back() == channels && ir::product(source.shape()) == channels;
  return is_vector ? Bias(reshape(source, {channels})) : std::nullopt;
}

}  // namespace

ir::Graph split_phases(const ir::Graph& graph) {
  const auto can_split = [&](const ir::Node& node) {
    const auto* op = node.as<ir::Convolution>();
    return op != nullptr && op->groups == 1 && op->strides.size() <= kMostSpatialAxes &&
           find_spread_axis(*op, graph[node.inputs[1]].type.shape);
  };
  if (std::none_of(graph.begin(), graph.end(), can_split)) {
    return graph;
  }
  const std::vector<int> uses = count_uses(graph);
  // The operands of each convolution that is split, in the new graph.
  std::map<ir::ValueId, ir::Values> operands;
  const auto split = [&](ir::ValueId old, const Bias& bias) {
    const ir::Values& inputs = operands.at(old);
    return convolve(*graph[old].as<ir::Convolution>(), inputs[0], inputs[1], bias);
  };
  return rewrite(graph,
                 [&](ir::Graph& /*result*/, ir::ValueId old,
                     const ir::Values& inputs) -> std::optional<Value> {
                   const ir::Node& node = graph[old];
                   if (can_split(node)) {
                     operands[old] = inputs;
                     return split(old, std::nullopt);
                   }
                   // The phases are stored before they are interleaved, and a half type is rounded
                   // there.
                   if (node.is(ir::ElementOp::Add) && operands.contains(node.inputs[0]) &&
                       uses[node.inputs[0]] == 1) {
                     if (const Bias bias = as_bias(inputs[1])) {
                       return split(node.inputs[0], bias);
                     }
                   }
                   return std::nullopt;
                 });
}

}  // namespace envoi::passes
