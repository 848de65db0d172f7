#pragma once

#include <optional>

#include "ir/value.h"

/// Finds the bytes that a quantized value is made of.
namespace envoi::passes {

/// (codes - zero) * scale. A parameter has the rank of the codes, and size 1 where it repeats.
struct Affine {
  ir::Value codes;
  std::optional<ir::Value> zero = std::nullopt;
  /// float32.
  std::optional<ir::Value> scale = std::nullopt;
  /// The codes are E4M3 and have no zero. Otherwise they are integers.
  bool is_float8 = false;
};

/// It looks through views, and for FP8 through conversions between float32 and the half types.
std::optional<Affine> as_affine(ir::Value value);

ir::Value multiply_parameters(ir::Value left, ir::Value right);

/// Whether the parameter repeats along the axes from `first` to before `end`.
bool repeats_along(const std::optional<ir::Value>& parameter, std::int64_t first, std::int64_t end);

/// Of the windows that a GPU's kernels take.
inline constexpr std::size_t kMaxSpatialAxes = 3;

/// Whether the node is a Matmul by one matrix, or a Convolution that is such a product of windows,
/// by weights of a fixed shape.
bool is_one_gemm(const ir::Graph& graph, const ir::Node& node);

}  // namespace envoi::passes
