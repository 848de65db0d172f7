#include "devices/cuda/wide_heads.h"

#include "devices/cuda/generate/kernels.h"
#include "ir/rewrite.h"

namespace envoi::cuda {
namespace {

using ir::Shape;
using ir::Value;

bool has_wide_heads(const ir::Graph& graph, const ir::Node& node) {
  if (!node.is<ir::Attention>() || !ir::is_half(node.type.dtype)) {
    return false;
  }
  const Shape& keys = graph[node.inputs[1]].type.shape;
  const Shape& result = node.type.shape;
  const auto is_wide = [](const ir::Size& size) {
    return is_multiple(size, 16) && surely_at_most(size, kMaxHalfKeySize);
  };
  return keys[2] == result[2] && is_wide(keys[3]) && is_wide(result[3]) &&
         surely_less(kMaxPackedHeadSize, result[3]);
}

/// Each entry along the axis, and then the same again.
Value doubled(Value x, std::int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis + 1, 1);
  const Value single = reshape(x, shape);
  shape[axis + 1] = 2;
  Shape merged = x.shape();
  merged[axis] = merged[axis] * 2;
  return reshape(broadcast(single, shape), merged);
}

}  // namespace

ir::Graph split_wide_heads(const ir::Graph& graph) {
  const auto is_wide = [&](const ir::Node& node) { return has_wide_heads(graph, node); };
  return rewrite_matching(graph, is_wide, [](const ir::Node& node, const ir::Values& inputs) {
    const Shape& values = inputs[2].shape();
    const Shape halved = {values[0], values[1], values[2] * 2, floor_divide(values[3], 2)};
    ir::Values operands = {doubled(inputs[0], 2), doubled(inputs[1], 2),
                           reshape(inputs[2], halved)};
    if (inputs.size() > operands.size()) {
      operands.push_back(doubled(inputs.back(), 1));
    }
    return reshape(emit(node.op, operands), node.type.shape);
  });
}

}  // namespace envoi::cuda
