#include "devices/cuda/pack.h"

#include <algorithm>

#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"
#include "devices/cuda/route.h"
#include "ir/value.h"

namespace envoi::cuda {
namespace {

using fusion::Step;
using fusion::View;

View permuted(View view, const ir::Dims& axes) {
  view.dims = ir::permuted(view.dims, axes);
  view.strides = ir::permuted(view.strides, axes);
  return view;
}

class Packer {
 public:
  Packer(fusion::Schedule& schedule, PackedWeights& weights)
      : schedule_(schedule), weights_(weights) {}

  void pack(Step& step) {
    const Route route = route_of(step);
    if (route == Route::Window || route == Route::NarrowGroups) {
      pack_filter(step.operands);
    } else if (is_quantized(step) || is_gathered(step)) {
      pack_densely(std::span(step.operands).subspan(1, count_weight_parts(step)));
    } else if (route == Route::Gemm || route == Route::MixedGemm || route == Route::Gemv ||
               route == Route::FewRows || may_share_with_gemv(step)) {
      pack_columns(step);
    }
  }

 private:
  /// cuBLAS reads the GEMV's layout as well, so a model's plans then have one copy.
  [[nodiscard]] bool may_share_with_gemv(const Step& step) const {
    if (route_of(step) != Route::Cublas) {
      return false;
    }
    const View& right = step.operands[1];
    return right.dims.size() == 2 && is_constant(schedule_, right) &&
           suits_gemv(right.dtype, right.dims[0].value()) &&
           is_multiple(right.dims[0], chunk_width(right));
  }

  /// A constant with its axes stored in the order `axes`, and its rows padded to `multiple`.
  View packed(const View& original, const ir::Dims& axes, std::int64_t multiple) {
    const View view = permuted(original, axes);
    const std::int64_t row = ir::product(std::span(view.dims).subspan(1)).value();
    const std::int64_t pitch = round_up(row, multiple);
    if (has_dense_rows(view) && view.strides[0] == pitch && is_multiple(view.offset, multiple) &&
        row == pitch) {
      return original;
    }
    return permuted(repacked(view, pitch), ir::inverse_axes(axes));
  }

  View repacked(View view, std::int64_t pitch) {
    const ir::WeightPtr weight =
        weights_.pack(schedule_.buffers[view.buffer].weight, bound::bind(view, {}), pitch);
    view.buffer = static_cast<fusion::BufferId>(schedule_.buffers.size());
    schedule_.buffers.push_back({.kind = fusion::BufferKind::Constant,
                                 .dtype = view.dtype,
                                 .count = weight->type.count(),
                                 .weight = weight});
    view.offset = 0;
    view.strides = ir::row_major_strides(view.dims);
    view.strides[0] = pitch;
    return view;
  }

  void pack_filter(std::vector<View>& operands) {
    if (operands.size() > 1 && is_constant(schedule_, operands[1])) {
      ir::Dims channels_last = ir::identity_axes(operands[1].dims.size());
      std::ranges::rotate(channels_last, channels_last.begin() + 1);
      operands[1] = packed(operands[1], channels_last, 1);
    }
  }

  void pack_densely(std::span<View> parts) {
    for (View& part : parts) {
      if (!part.is_dense() || part.offset != 0) {
        part = repacked(part, ir::product(std::span(part.dims).subspan(1)).value());
      }
    }
  }

  /// Makes the weights of each column of a product's result contiguous.
  void pack_columns(Step& step) {
    View& right = step.operands[1];
    if (is_constant(schedule_, right)) {
      const bool is_matmul = step.anchor && std::holds_alternative<ir::Matmul>(*step.anchor);
      const ir::Dims axes = is_matmul ? ir::Dims{1, 0} : ir::identity_axes(right.dims.size());
      right = packed(right, axes, chunk_width(right));
    }
  }

  fusion::Schedule& schedule_;
  PackedWeights& weights_;
};

}  // namespace

void pack_weights(fusion::Schedule& schedule, PackedWeights& weights) {
  Packer packer(schedule, weights);
  for (Step& step : schedule.steps) {
    packer.pack(step);
  }
}

}  // namespace envoi::cuda
