#include "devices/cuda/route.h"

#include <algorithm>
#include <limits>

#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr std::size_t kMaxSpatialAxes = 3;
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
  if (ir::is_half(result.dtype) && op.groups == 1) {
    return Route::Product;
  }
  const bool fits = std::max(result.count(), ir::product(input)) <= kMaxLibrarySize;
  return if_true(fits && op.before == op.after && result.dtype != DType::Float64, Route::Cudnn);
}

OptionalRoute attention_route(DType dtype, std::int64_t key_size, std::int64_t value_size) {
  const std::int64_t widest = std::max(key_size, value_size);
  if (ir::is_half(dtype) && key_size % 8 == 0 && value_size % 8 == 0 &&
      widest <= kMaxHalfHeadSize) {
    return Route::HalfAttention;
  }
  return if_true(dtype != DType::Float64 && widest <= kMaxFloatHeadSize, Route::FloatAttention);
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
          [&](const ir::Attention&) {
            return attention_route(dtype, first.back(), result.dims().back());
          },
          [](const ir::CachedAttention&) -> OptionalRoute { return std::nullopt; },
          [](const ir::QuantizedMatmul&) -> OptionalRoute { return std::nullopt; },
          [](const auto&) -> OptionalRoute { return Route::Normalize; }},
      anchor);
}

/// Whether the tensor-core kernel can get a matmul's right operand in chunks along its depth.
bool has_weights_in_chunks(const fusion::Schedule& schedule, fusion::View weights) {
  std::ranges::reverse(weights.dims);
  std::ranges::reverse(weights.strides);
  return schedule.buffers[weights.buffer].kind == fusion::Buffer::Kind::Constant ||
         is_in_chunks(weights);
}

}  // namespace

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
  const bool is_own_matmul =
      route == Route::Product && std::holds_alternative<ir::Matmul>(*step.anchor);
  return is_own_matmul && !has_weights_in_chunks(schedule, step.operands[1]) ? Route::Cublas
                                                                             : *route;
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
