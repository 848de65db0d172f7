#include "devices/cuda/route.h"

#include <algorithm>
#include <limits>

#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"

namespace envoi::cuda {
namespace {

constexpr std::size_t kMaxSpatialAxes = 3;
/// The input channels of a group. With more, the tensor cores are quicker.
constexpr std::int64_t kMaxNarrowGroup = 12;
constexpr std::int64_t kMaxLibrarySize = std::numeric_limits<std::int32_t>::max();

using OptionalRoute = std::optional<Route>;

OptionalRoute if_true(bool condition, Route route) {
  return condition ? OptionalRoute(route) : std::nullopt;
}

OptionalRoute convolution_route(const ir::Convolution& op, const ir::Type& result,
                                const ir::Dims& input) {
  const bool is_spread = std::ranges::any_of(op.input_dilations, [](auto d) { return d != 1; });
  if (is_spread || op.strides.size() > kMaxSpatialAxes) {
    return std::nullopt;
  }
  if (op.groups == input.back() && op.groups == result.dims().back()) {
    return Route::Window;
  }
  if (ir::is_half(result.dtype)) {
    const bool is_narrow = op.groups > 1 && input.back() / op.groups <= kMaxNarrowGroup;
    return is_narrow ? Route::NarrowGroups : Route::Product;
  }
  const bool fits = std::max(result.count(), ir::product(input)) <= kMaxLibrarySize;
  return if_true(fits && op.before == op.after && result.dtype != DType::Float64, Route::Cudnn);
}

OptionalRoute attention_route(const ir::Type& result, const ir::Dims& queries, bool is_cached) {
  const std::int64_t key_size = queries.back();
  const std::int64_t value_size = result.dims().back();
  const std::int64_t widest = std::max(key_size, value_size);
  const bool is_in_packs = key_size % 8 == 0 && value_size % 8 == 0 && widest <= kMaxPackedHeadSize;
  if (result.dtype == DType::Float64) {
    return std::nullopt;
  }
  if (is_in_packs && queries[1] == 1) {
    return Route::QueryAttention;
  }
  if (is_in_packs && ir::is_half(result.dtype)) {
    return Route::HalfAttention;
  }
  if (widest <= kMaxFloatHeadSize) {
    return Route::FloatAttention;
  }
  // The recipe would read the whole cache.
  return if_true(is_in_packs && is_cached, Route::QueryAttention);
}

/// `first` and `second` are the sizes of the operands, for the operators that depend on them.
OptionalRoute anchor_route(const ir::Op& anchor, const ir::Type& result, const ir::Dims& first,
                           const ir::Dims& second) {
  const DType dtype = result.dtype;
  return std::visit(
      ir::Overloaded{
          [](const ir::Reduce&) -> OptionalRoute { return Route::Reduce; },
          [](const ir::Scan&) -> OptionalRoute { return Route::Scan; },
          [](const ir::ArgSort&) -> OptionalRoute { return Route::Sort; },
          [&](const ir::Pool& op) {
            return if_true(op.window.size() <= kMaxSpatialAxes, Route::Window);
          },
          [&](const ir::Matmul&) {
            const bool has_own_kernel = ir::is_half(dtype) && second.size() == 2;
            return if_true(ir::is_float(dtype), has_own_kernel ? Route::Product : Route::Cublas);
          },
          [&](const ir::Convolution& op) {
            return ir::is_float(dtype) ? convolution_route(op, result, first) : std::nullopt;
          },
          [&](const ir::Attention&) { return attention_route(result, first, false); },
          [&](const ir::CachedAttention&) { return attention_route(result, first, true); },
          [](const ir::QuantizedMatmul&) -> OptionalRoute { return Route::FloatProduct; },
          [](const ir::TopK&) -> OptionalRoute { return Route::Sort; },
          [](const ir::Softmax&) -> OptionalRoute { return Route::Normalize; },
          [](const ir::LayerNorm&) -> OptionalRoute { return Route::Normalize; },
          [](const ir::RmsNorm&) -> OptionalRoute { return Route::Normalize; },
          [&](const ir::Distance&) { return if_true(dtype == DType::Float32, Route::Distance); },
          [](const ir::Eliminate&) -> OptionalRoute { return Route::Eliminate; },
          [](const ir::Fft&) -> OptionalRoute { return Route::Cufft; },
          [](const ir::NotAnchor auto&) -> OptionalRoute { return std::nullopt; }},
      anchor);
}

/// Whether the tensor-core kernel can get a matmul's right operand in chunks along its depth.
bool has_weights_in_chunks(const fusion::Schedule& schedule, fusion::View weights) {
  std::ranges::reverse(weights.dims);
  std::ranges::reverse(weights.strides);
  return is_constant(schedule, weights) || is_in_chunks(weights);
}

/// The route of a Matmul or QuantizedMatmul, which depends on where its operands are.
Route product_route(const fusion::Schedule& schedule, const fusion::Step& step, Route usual) {
  if (step.body.rows == 1 && has_matvec_weights(schedule, step)) {
    return Route::Matvec;
  }
  if (usual == Route::FloatProduct) {
    return ir::is_half(step.result.dtype) && group_depth(step) % 8 == 0 ? Route::Product : usual;
  }
  const bool is_readable =
      usual != Route::Product || has_weights_in_chunks(schedule, step.operands[1]);
  return is_readable ? usual : Route::Cublas;
}

}  // namespace

bool has_matvec_weights(const fusion::Schedule& schedule, const fusion::Step& step) {
  // A shorter vector would leave most of a warp idle.
  constexpr std::int64_t kMinDepth = 64;
  const fusion::View& left = step.operands[0];
  const std::int64_t depth = left.dims.back();
  const auto is_weight = [&](const fusion::View& view) {
    return view.dims.size() == 2 && is_constant(schedule, view);
  };
  return left.dtype != DType::Float64 && depth >= kMinDepth &&
         depth * dtype_size(left.dtype) <= kMaxVectorBytes &&
         group_depth(step) % chunk_depth(step) == 0 &&
         std::all_of(step.operands.begin() + 1, step.operands.end(), is_weight);
}

bool has_kernel(const ir::Graph& graph, const ir::Node& node) {
  const auto dims = [&](std::size_t position) {
    return position < node.inputs.size() ? graph[node.inputs[position]].type.dims() : ir::Dims{};
  };
  return anchor_route(node.op, node.type, dims(0), dims(1)).has_value();
}

Route route_of(const fusion::Schedule& schedule, const fusion::Step& step) {
  if (!step.anchor) {
    return Route::Pointwise;
  }
  const auto dims = [&](std::size_t position) {
    return position < step.operands.size() ? step.operands[position].dims : ir::Dims{};
  };
  const OptionalRoute route = anchor_route(*step.anchor, step.result, dims(0), dims(1));
  if (!route) {
    throw UnsupportedError("The cuda device has no kernel for " + fusion::summary(step));
  }
  const bool is_product = std::holds_alternative<ir::Matmul>(*step.anchor) || is_quantized(step);
  return is_product ? product_route(schedule, step, *route) : *route;
}

std::optional<MatrixLayout> matrix_layout(const fusion::View& view) {
  const std::size_t row_axis = view.dims.size() - 2;
  const std::int64_t rows = view.dims[row_axis];
  const std::int64_t columns = view.dims.back();
  const std::int64_t row_pitch = rows == 1 ? columns : view.strides[row_axis];
  const std::int64_t column_pitch = view.strides.back();

  MatrixLayout layout;
  if (column_pitch == 1 && row_pitch >= columns) {
    layout.pitch = row_pitch;
  } else if ((rows == 1 || row_pitch == 1) && column_pitch >= rows) {
    layout = {.transposed = true, .pitch = column_pitch};
  } else {
    return std::nullopt;
  }

  std::int64_t matrices = 1;
  for (std::size_t axis = row_axis; axis-- > 0;) {
    if (matrices == 1) {
      layout.batch_pitch = view.strides[axis];
    } else if (view.dims[axis] > 1 && view.strides[axis] != matrices * layout.batch_pitch) {
      return std::nullopt;
    }
    matrices *= view.dims[axis];
  }
  return layout;
}

}  // namespace envoi::cuda
