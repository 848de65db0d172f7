#include "devices/cuda/upsampling.h"

#include <algorithm>
#include <span>

#include "fusion/views.h"
#include "ir/division.h"
#include "ir/literal.h"
#include "ir/rewrite.h"
#include "passes/matching.h"

namespace envoi::cuda {
namespace {

using ir::Value;

/// A larger factor would multiply the weights for little.
constexpr std::int64_t kMaxFactor = 8;

/// A convolution's input without the repetitions along its spatial axes: `source`, in `shape`.
struct SmallPicture {
  Value source;
  ir::Shape shape;
  ir::Dims factors;
};

/// Takes out a repetition of each run of `run` elements, if those are one step along a spatial
/// axis.
bool drop_repeats(SmallPicture& small, const ir::Size& run, const ir::Size& factor) {
  for (std::size_t axis = 1; factor.is_literal() && axis + 1 < small.shape.size(); ++axis) {
    const std::int64_t whole = small.factors[axis - 1] * factor.value();
    if (whole > 0 && whole <= kMaxFactor && is_multiple(small.shape[axis], factor.value()) &&
        ir::product(std::span(small.shape).subspan(axis + 1)) == run) {
      small.shape[axis] = floor_divide(small.shape[axis], factor);
      small.factors[axis - 1] = whole;
      return true;
    }
  }
  return false;
}

/// Takes out the Broadcast that the picture is a reshape of.
std::optional<SmallPicture> shrink(SmallPicture small) {
  const Value repeated = passes::beneath<ir::Reshape>(small.source);
  if (!repeated.node().is<ir::Broadcast>()) {
    return std::nullopt;
  }
  small.source = repeated.input(0);
  const std::span<const ir::Size> once = small.source.shape();
  for (std::size_t axis = once.size(); axis-- > 0;) {
    const ir::Size& factor = repeated.shape()[axis];
    if (once[axis] != factor && !drop_repeats(small, ir::product(once.subspan(axis + 1)), factor)) {
      return std::nullopt;
    }
  }
  return small;
}

bool is_plain(const ir::Convolution& op, const ir::Shape& weight) {
  for (std::size_t axis = 0; axis < op.strides.size(); ++axis) {
    if (op.strides[axis] != 1 || op.dilations[axis] != 1 || op.input_dilations[axis] != 1 ||
        !op.before[axis].is_literal() || op.before[axis].value() >= weight[axis + 1].value()) {
      return false;
    }
  }
  return op.groups == 1;
}

bool may_be_upsampled(const ir::Graph& graph, const ir::Node& node) {
  // An infinity that meets taps of both signs gives NaN, but not if it meets their sum. float32
  // promises that NaN.
  const auto* op = node.as<ir::Convolution>();
  return op != nullptr && ir::is_half(node.type.dtype) &&
         graph[fusion::skip_reshapes(graph, node.inputs[0])].is<ir::Broadcast>() &&
         graph[fusion::skip_plain_views(graph, node.inputs[1])].is<ir::Constant>() &&
         is_literal(graph[node.inputs[1]].type.shape) &&
         is_plain(*op, graph[node.inputs[1]].type.shape);
}

/// Each tap is the sum of the `factor` old ones that meet the copies of one pixel.
Value sum_taps(Value weight, std::int64_t axis, std::int64_t factor) {
  const auto shifted = [&](std::int64_t distance) {
    ir::Shape before(weight.rank(), 0);
    ir::Shape after = before;
    before[axis] = distance;
    after[axis] = factor - 1 - distance;
    return pad(weight, before, after, ir::make_literal(weight.dtype(), 0));
  };
  Value sum = shifted(0);
  for (std::int64_t distance = 1; distance < factor; ++distance) {
    sum = sum + shifted(distance);
  }
  return sum;
}

std::optional<Value> convolve_small(ir::Convolution op, Value x, Value weight) {
  SmallPicture small{x, x.shape(), ir::Dims(op.strides.size(), 1)};
  while (std::optional<SmallPicture> smaller = shrink(small)) {
    small = *std::move(smaller);
  }
  if (small.shape == x.shape()) {
    return std::nullopt;
  }
  weight = cast(weight, DType::Float32);
  for (std::size_t axis = 0; axis < small.factors.size(); ++axis) {
    const std::int64_t factor = small.factors[axis];
    weight = sum_taps(weight, static_cast<std::int64_t>(axis) + 1, factor);
    op.input_dilations[axis] = factor;
    op.before[axis] = op.before[axis] + (factor - 1);
    op.after[axis] = op.after[axis] + (factor - 1);
  }
  return emit(op, {reshape(small.source, small.shape), cast(weight, x.dtype())});
}

}  // namespace

std::optional<ir::Graph> absorb_upsampling(const ir::Graph& graph) {
  const auto is_candidate = [&](const ir::Node& node) { return may_be_upsampled(graph, node); };
  if (std::ranges::none_of(graph, is_candidate)) {
    return std::nullopt;
  }
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old, const ir::Values& inputs) {
    const ir::Node& node = graph[old];
    return is_candidate(node) ? convolve_small(*node.as<ir::Convolution>(), inputs[0], inputs[1])
                              : std::nullopt;
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::cuda
