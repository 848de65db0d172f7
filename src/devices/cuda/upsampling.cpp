#include "devices/cuda/upsampling.h"

#include <algorithm>

#include "fusion/views.h"
#include "ir/division.h"
#include "ir/literal.h"
#include "ir/rewrite.h"

namespace envoi::cuda {
namespace {

using ir::Value;

constexpr std::int64_t kMaxFactor = 8;

/// A convolution's input, without the repetitions along each spatial axis.
struct SmallPicture {
  ir::Dims factors;
  /// Over the value beneath the input's views.
  fusion::View view;
};

/// The input as strides, with each spatial axis split in two, if the second of each only repeats.
std::optional<fusion::View> without_repeats(const ir::Graph& graph, ir::ValueId input,
                                            const ir::Dims& factors) {
  const ir::Shape& shape = graph[input].type.shape;
  ir::Shape split = {shape.front()};
  for (std::size_t axis = 0; axis < factors.size(); ++axis) {
    if (!is_multiple(shape[axis + 1], factors[axis])) {
      return std::nullopt;
    }
    split.insert(split.end(), {floor_divide(shape[axis + 1], factors[axis]), factors[axis]});
  }
  split.push_back(shape.back());
  std::optional<fusion::View> view = fusion::strided_view(graph, input, split);
  for (auto axis = std::ssize(factors); view && axis > 0; --axis) {
    if (factors[axis - 1] > 1 && view->strides[2 * axis] != 0) {
      return std::nullopt;
    }
    view->dims.erase(view->dims.begin() + 2 * axis);
    view->strides.erase(view->strides.begin() + 2 * axis);
  }
  return view;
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

std::optional<SmallPicture> find_small_picture(const ir::Graph& graph, const ir::Node& node) {
  // An infinity that meets taps of both signs gives NaN, but not if it meets their sum. float32
  // promises that NaN.
  const auto* op = node.as<ir::Convolution>();
  if (op == nullptr || !ir::is_half(node.type.dtype) ||
      !graph[fusion::skip_plain_views(graph, node.inputs[1])].is<ir::Constant>() ||
      !is_literal(graph[node.inputs[1]].type.shape) ||
      !is_plain(*op, graph[node.inputs[1]].type.shape) ||
      !fusion::is_plain_view(graph[fusion::skip_reshapes(graph, node.inputs[0])])) {
    return std::nullopt;
  }
  // The last so many axes have one factor. A video's frames may stay as they are.
  for (std::size_t kept = 0; kept < op->strides.size(); ++kept) {
    for (std::int64_t factor = kMaxFactor; factor > 1; --factor) {
      ir::Dims factors(kept, 1);
      factors.resize(op->strides.size(), factor);
      if (std::optional<fusion::View> view = without_repeats(graph, node.inputs[0], factors)) {
        return SmallPicture{std::move(factors), *std::move(view)};
      }
    }
  }
  return std::nullopt;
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

Value convolve_small(ir::Convolution op, const SmallPicture& small, Value x, Value weight) {
  const Value source(x.graph(), fusion::skip_plain_views(x.graph(), x.id()));
  const fusion::View& view = small.view;
  const bool is_whole = view.is_dense() && view.offset == 0 &&
                        ir::product(view.dims) == ir::product(source.shape());
  x = is_whole ? reshape(source, view.dims)
               : emit(ir::Strided{view.dims, view.strides, view.offset}, {source});
  weight = cast(weight, DType::Float32);
  for (std::size_t axis = 0; axis < small.factors.size(); ++axis) {
    const std::int64_t factor = small.factors[axis];
    weight = sum_taps(weight, static_cast<std::int64_t>(axis) + 1, factor);
    op.input_dilations[axis] = factor;
    op.before[axis] = op.before[axis] + (factor - 1);
    op.after[axis] = op.after[axis] + (factor - 1);
  }
  return emit(op, {x, cast(weight, x.dtype())});
}

}  // namespace

std::optional<ir::Graph> absorb_upsampling(const ir::Graph& graph) {
  const auto is_upsampled = [&](const ir::Node& node) {
    return find_small_picture(graph, node).has_value();
  };
  if (std::ranges::none_of(graph, is_upsampled)) {
    return std::nullopt;
  }
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const ir::Values& inputs) -> std::optional<Value> {
    const std::optional<SmallPicture> small = find_small_picture(graph, graph[old]);
    if (!small) {
      return std::nullopt;
    }
    return convolve_small(*graph[old].as<ir::Convolution>(), *small, inputs[0], inputs[1]);
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::cuda
