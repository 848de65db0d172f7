#include "devices/cuda/window_rows.h"

#include <algorithm>

#include "devices/cuda/generate/kernels.h"
#include "ir/rewrite.h"
#include "passes/affine.h"
#include "passes/float8_products.h"

namespace envoi::cuda {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;

/// A copy of the input pays only in a half type, for so many pixels of result and elements in a
/// row.
constexpr std::int64_t kFewestCopiedPixels = 1 << 16;
constexpr std::int64_t kShortestCopiedRow = 16;

/// The last spatial axis of a convolution.
class WindowRows {
 public:
  WindowRows(const ir::Graph& graph, const ir::Node& node)
      : op_(std::get<ir::Convolution>(node.op)),
        result_(node.type),
        input_(graph[node.inputs[0]].type.shape),
        filter_(graph[node.inputs[1]].type.shape),
        channels_(filter_.back().value()),
        taps_(filter_.end()[-2].value()),
        chunk_(kChunkBits / 8 / static_cast<std::int64_t>(dtype_size(result_.dtype))) {}

  [[nodiscard]] bool pay_to_merge() const {
    if (channels_ >= chunk_ || taps_ == 1 || op_.dilations.back() != 1) {
      return false;
    }
    if (are_patches() && channels_ * taps_ % chunk_ == 0) {
      return true;
    }
    return ir::is_half(result_.dtype) && channels_ * taps_ >= kShortestCopiedRow &&
           surely_at_most(filter_[0] * kFewestCopiedPixels, result_.elements());
  }

  [[nodiscard]] Value convolve(Value x, Value weights) const {
    ir::Convolution op = op_;
    op.strides.back() = 1;
    op.before.back() = op.after.back() = 0;
    return emit(op, {as_pixels(rows_of(x), input_, outputs()), as_pixels(weights, filter_, 1)});
  }

 private:
  [[nodiscard]] const Size& outputs() const { return result_.shape.end()[-2]; }

  /// Whether the windows lie side by side, and cover the input.
  [[nodiscard]] bool are_patches() const {
    return op_.strides.back() == taps_ && op_.before.back() == 0 && op_.after.back() == 0 &&
           outputs() * taps_ == input_.end()[-2];
  }

  [[nodiscard]] Value rows_of(Value x) const {
    if (are_patches()) {
      return x;
    }
    const Size lines = ir::product(std::span(input_).first(input_.size() - 2));
    const Value padded =
        pad(reshape(x, {lines, input_.end()[-2] * channels_}), {0, op_.before.back() * channels_},
            {0, op_.after.back() * channels_}, ir::Literal{x.dtype(), 0});
    const ir::Strided windows{{lines, outputs(), taps_ * channels_},
                              {padded.shape()[1], op_.strides.back() * channels_, 1},
                              0};
    return emit(windows, {padded});
  }

  /// `shape` with another width, and channels that zeros fill to whole chunks.
  [[nodiscard]] Value as_pixels(Value rows, Shape shape, const Size& width) const {
    const std::int64_t length = taps_ * channels_;
    shape.end()[-2] = width;
    shape.back() = length;
    Shape after(shape.size(), 0);
    after.back() = round_up(length, chunk_) - length;
    return pad(reshape(rows, shape), Shape(shape.size(), 0), after, ir::Literal{rows.dtype(), 0});
  }

  ir::Convolution op_;
  ir::Type result_;
  Shape input_;
  Shape filter_;
  std::int64_t channels_;
  std::int64_t taps_;
  std::int64_t chunk_;
};

bool gains(const ir::Graph& graph, const ir::Node& node) {
  return node.is<ir::Convolution>() && ir::compute_type(node.type.dtype) == DType::Float32 &&
         passes::is_one_gemm(graph, node) && !passes::as_float8_product(graph, node) &&
         WindowRows(graph, node).pay_to_merge();
}

}  // namespace

std::optional<ir::Graph> merge_window_rows(const ir::Graph& graph) {
  if (std::ranges::none_of(graph, [&](const ir::Node& node) { return gains(graph, node); })) {
    return std::nullopt;
  }
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const ir::Values& inputs) -> std::optional<Value> {
    if (!gains(graph, graph[old])) {
      return std::nullopt;
    }
    return WindowRows(graph, graph[old]).convolve(inputs[0], inputs[1]);
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::cuda
