#include "devices/mlx/padding.h"

#include <algorithm>

#include "ir/literal.h"
#include "ir/rewrite.h"

namespace envoi::mlx_device {
namespace {

/// For each axis of the input. Where that is spread out, Metal's kernels check every tap.
ir::Shape excess_padding(const ir::Convolution& op) {
  ir::Shape excess(op.after.size() + 2, 0);
  for (std::size_t axis = 0; axis < op.after.size(); ++axis) {
    if (op.input_dilations[axis] == 1) {
      excess[axis + 1] = maximum(op.after[axis] - op.before[axis], 0);
    }
  }
  return excess;
}

bool has_excess_padding(const ir::Node& node) {
  const auto* op = node.as<ir::Convolution>();
  const auto is_positive = [](const ir::Size& size) { return size != 0; };
  return op != nullptr && std::ranges::any_of(excess_padding(*op), is_positive);
}

}  // namespace

ir::Graph pad_convolutions(const ir::Graph& graph) {
  const auto pad_input = [](const ir::Node& node, const ir::Values& inputs) {
    ir::Convolution op = *node.as<ir::Convolution>();
    const ir::Shape excess = excess_padding(op);
    for (std::size_t axis = 0; axis < op.after.size(); ++axis) {
      op.after[axis] = op.after[axis] - excess[axis + 1];
    }
    const ir::Literal zero = ir::make_literal(inputs[0].dtype(), 0);
    return emit(op, {pad(inputs[0], ir::Shape(excess.size(), 0), excess, zero), inputs[1]});
  };
  return rewrite_matching(graph, has_excess_padding, pad_input);
}

}  // namespace envoi::mlx_device
