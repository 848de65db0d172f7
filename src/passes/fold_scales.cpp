#include "ir/rewrite.h"
#include "passes/constness.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::ValueId;

/// scale_shift(product + bias, scale, shift), with constants that vary along the channels alone.
struct Match {
  ValueId product;
  ValueId scale;
  ValueId shift;
  std::optional<ValueId> bias;
};

class Matcher {
 public:
  explicit Matcher(const ir::Graph& graph)
      : graph_(graph), uses_(count_uses(graph)), constness_(graph) {}

  std::optional<Match> match(const ir::Node& node) {
    if (!node.is(ir::ElementOp::ScaleShift)) {
      return std::nullopt;
    }
    // A single scale is a number that the model wrote, not a norm, and is left alone.
    const std::optional<ValueId> scale = constness_.channel_vector(node.inputs[1]);
    const std::optional<ValueId> shift = constness_.channel_vector(node.inputs[2]);
    if (!scale || !shift || node.type.shape.back() == 1) {
      return std::nullopt;
    }
    Match found{node.inputs[0], *scale, *shift, std::nullopt};
    const ir::Node& sum = graph_[found.product];
    if (sum.is(ir::ElementOp::Add) && uses_[found.product] == 1) {
      found.bias = constness_.channel_vector(sum.inputs[1]);
      found.product = found.bias ? sum.inputs[0] : found.product;
    }
    const ir::Node& product = graph_[found.product];
    if (!product.is<ir::Convolution, ir::Matmul>() || uses_[found.product] != 1 ||
        !constness_.holds(product.inputs[1])) {
      return std::nullopt;
    }
    return found;
  }

 private:
  const ir::Graph& graph_;
  std::vector<int> uses_;
  Constness constness_;
};

/// float16 has so little range that a scale can make a channel's weights overflow, or lose digits.
bool fits_float16(Value weight, std::int64_t channel_axis, const Evaluator& evaluate) {
  ir::Graph test;
  const Value copy = copy_constant(weight.graph(), weight.id(), test);
  ir::Dims axes = ir::identity_axes(copy.rank());
  std::erase(axes, channel_axis);
  const Value peaks = reduce(ir::Reduction::Maximum, apply(ir::ElementOp::Abs, {copy}), axes);
  const Value is_large_enough =
      (full_like(peaks, 0x1p-12) <= peaks) | equal(peaks, full_like(peaks, 0));
  const Value fits = is_large_enough & (peaks < full_like(peaks, 65504));
  test.add_output(reduce(ir::Reduction::Minimum, fits, {channel_axis}).id());
  return !ir::has_check(test) && *evaluate(test) != std::byte{0};
}

std::optional<Value> fold(const ir::Graph& source, const Match& match, Value x,
                          const Evaluator& evaluate) {
  const Value product = match.bias ? x.input(0) : x;
  const DType wide = ir::compute_type(x.dtype());
  const ir::Size channels = x.shape().back();
  const auto channel_vector = [&](ValueId id) {
    return cast(reshape(copy_constant(source, id, x.graph()), {channels}), wide);
  };
  const Value scale = channel_vector(match.scale);
  Value shift = channel_vector(match.shift);
  if (match.bias) {
    shift = channel_vector(*match.bias) * scale + shift;
  }

  const Value weight = product.input(1);
  ir::Shape along_outputs(weight.rank(), 1);
  const std::int64_t channel_axis = product.node().is<ir::Convolution>() ? 0 : weight.rank() - 1;
  along_outputs[channel_axis] = channels;
  const Value factors = broadcast(reshape(scale, along_outputs), weight.shape());
  const Value scaled = cast(weight, wide) * factors;
  if (x.dtype() == DType::Float16 && !fits_float16(scaled, channel_axis, evaluate)) {
    return std::nullopt;
  }

  const Value result = emit(product.node().op, {product.input(0), cast(scaled, x.dtype())});
  shift = broadcast(shift, result.shape());
  if (wide == x.dtype()) {
    return result + shift;
  }
  return apply(ir::ElementOp::ScaleShift, {result, full_like(shift, 1), shift});
}

}  // namespace

ir::Graph fold_scales(const ir::Graph& graph, const Evaluator& evaluate) {
  Matcher matcher(graph);
  return rewrite(graph, [&](ir::Graph& /*result*/, ValueId old, const ir::Values& inputs) {
    const std::optional<Match> match = matcher.match(graph[old]);
    return match ? fold(graph, *match, inputs[0], evaluate) : std::nullopt;
  });
}

}  // namespace envoi::passes
