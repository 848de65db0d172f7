#include "devices/cuda/patches.h"

#include "devices/cuda/generate/kernels.h"
#include "ir/rewrite.h"
#include "passes/affine.h"
#include "passes/float8_products.h"

namespace envoi::cuda {
namespace {

using ir::Shape;
using ir::Value;

/// Whether the windows cover the last spatial axis side by side, and only their rows are chunks.
bool has_patches_of_short_pixels(const ir::Graph& graph, const ir::Node& node) {
  const auto* op = node.as<ir::Convolution>();
  if (op == nullptr || ir::compute_type(node.type.dtype) != DType::Float32 ||
      !passes::is_one_gemm(graph, node) || passes::as_float8_product(graph, node)) {
    return false;
  }
  const Shape& filter = graph[node.inputs[1]].type.shape;
  const std::int64_t taps = filter.end()[-2].value();
  const std::int64_t pixel_bits =
      filter.back().value() * 8 * static_cast<std::int64_t>(dtype_size(node.type.dtype));
  return pixel_bits % kChunkBits != 0 && pixel_bits * taps % kChunkBits == 0 &&
         op->strides.back() == taps && op->dilations.back() == 1 && op->before.back() == 0 &&
         op->after.back() == 0 &&
         node.type.shape.end()[-2] * taps == graph[node.inputs[0]].type.shape.end()[-2];
}

/// `x` with so many wider pixels along its last spatial axis.
Value with_width(Value x, const ir::Size& width, const ir::Size& channels) {
  Shape shape = x.shape();
  shape.end()[-2] = width;
  shape.back() = channels;
  return reshape(x, shape);
}

}  // namespace

ir::Graph merge_patch_rows(const ir::Graph& graph) {
  const auto gains = [&](const ir::Node& node) { return has_patches_of_short_pixels(graph, node); };
  return rewrite_matching(graph, gains, [](const ir::Node& node, const ir::Values& inputs) {
    ir::Convolution op = std::get<ir::Convolution>(node.op);
    const ir::Size channels = inputs[1].shape().back() * op.strides.back();
    op.strides.back() = 1;
    return emit(op, {with_width(inputs[0], node.type.shape.end()[-2], channels),
                     with_width(inputs[1], 1, channels)});
  });
}

}  // namespace envoi::cuda
