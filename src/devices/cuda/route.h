#pragma once

#include <cstdint>
#include <optional>

#include "fusion/schedule.h"

/// Which kernel or library runs what.
namespace envoi::cuda {

enum class Route : std::uint8_t {
  Pointwise,
  Normalize,
  Reduce,
  Scan,
  Sort,
  Eliminate,
  Distance,
  Window,
  NarrowGroups,
  Product,
  FloatProduct,
  Matvec,
  HalfAttention,
  FloatAttention,
  QueryAttention,
  Cublas,
  Cudnn,
  Cufft,
};

/// Whether a composite has a route.
bool has_kernel(const ir::Graph& graph, const ir::Node& node);

Route route_of(const fusion::Schedule& schedule, const fusion::Step& step);

/// Whether a Matmul's step would be a Matvec if it had one row.
bool has_matvec_weights(const fusion::Schedule& schedule, const fusion::Step& step);

/// A stack of matrices, as cuBLAS takes it.
struct MatrixLayout {
  /// Whether columns are contiguous, and not rows.
  bool transposed = false;
  std::int64_t pitch = 0;
  std::int64_t batch_pitch = 0;
};

std::optional<MatrixLayout> matrix_layout(const fusion::View& view);

}  // namespace envoi::cuda
