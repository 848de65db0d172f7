#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "devices/cuda/gpu.h"
#include "devices/cuda/packed_weights.h"
#include "fusion/schedule.h"
#include "ir/conditions.h"

/// Which kernel or library runs what.
namespace envoi::cuda {

enum class Route : std::uint8_t {
  /// That of a step with no anchor.
  Pointwise,
  Normalize,
  GroupNorm,
  Reduce,
  Scan,
  Sort,
  Eliminate,
  Distance,
  Window,
  NarrowGroups,
  /// On the tensor cores, of a half type, float32 or bytes.
  Gemm,
  FloatGemm,
  /// Of float32 by weights that are held in 16 bits.
  MixedGemm,
  Gemv,
  /// A product of up to kMaxFewRows.
  FewRows,
  /// A GatherMatmul: as a GEMV for each of a few pairs of a row and an expert, or as a grouped
  /// GEMM.
  ExpertGemv,
  ExpertGemm,
  ExpertFloatGemm,
  Recurrence,
  TiledAttention,
  FloatAttention,
  QueryAttention,
  PagedAttention,
  Cublas,
  Cudnn,
  Cufft,
};

inline bool is_library(Route route) {
  return route == Route::Cublas || route == Route::Cudnn || route == Route::Cufft;
}

/// Nothing for a composite that needs its recipe, and for a node that is no anchor.
std::optional<Route> find_route(const ir::Graph& graph, const ir::Node& node, const Gpu& gpu,
                                PackedWeights& weights, ir::Conditions& conditions);

template <class Number>
Route route_of(const fusion::BasicStep<Number>& step) {
  return static_cast<Route>(step.route);
}

/// The two tensors of bytes that a product of integers or of FP8 numbers reads.
std::optional<std::array<ir::ValueId, 2>> multiplied_bytes(const ir::Graph& graph,
                                                           const ir::Node& node);

/// Whether the operand is the same part of a weight in every call, and so can be packed.
bool is_weight(const ir::Graph& graph, const ir::Node& anchor, std::size_t position);

/// Whether the GEMV kernel takes a vector of this type and length.
bool suits_gemv(DType dtype, std::int64_t depth);

/// Whether a float32 product of this depth can take its weights in 16 bits.
bool suits_narrowing(std::int64_t depth);

}  // namespace envoi::cuda
