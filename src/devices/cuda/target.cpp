#include "devices/cuda/target.h"

#include <algorithm>
#include <bit>

#include "devices/cuda/generate/group_norm.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/trailers.h"
#include "devices/cuda/libraries/matrix_layout.h"
#include "devices/cuda/patches.h"
#include "devices/cuda/recurrence_operands.h"
#include "devices/cuda/route.h"
#include "devices/cuda/upsampling.h"
#include "devices/cuda/wide_heads.h"
#include "fusion/group_norm.h"
#include "fusion/placement.h"
#include "fusion/target.h"
#include "passes/float8_products.h"
#include "recipes/composites.h"
#include "recipes/fourier.h"

namespace envoi::cuda {
namespace {

/// Up to so many operands are cheaper to evaluate for each element than to give a kernel each.
constexpr std::size_t kMaxInlinedParts = 4;

bool reads_weights(const ir::Graph& graph, const ir::Node& product, std::size_t position,
                   const fusion::View& view) {
  if (is_weight(graph, product, position)) {
    return true;
  }
  if (product.is<ir::QuantizedMatmul>()) {
    return view.is_dense() && view.offset == 0;
  }
  // A Matmul has its route only if that reads the operand.
  return product.is<ir::Matmul>() || has_dense_rows(view);
}

template <class Op>
bool has_anchor(const fusion::Step& step) {
  return step.anchor && std::holds_alternative<Op>(*step.anchor);
}

/// A row of it is a group for each lane of a team, so that partners meet by a shuffle.
bool is_norm_of_heads(const fusion::Step& step) {
  const ir::Size& columns = step.body.columns;
  return has_anchor<ir::RmsNorm>(step) && ir::compute_type(step.result.dtype) == DType::Float32 &&
         columns.is_literal() && columns.value() <= kMaxPackedHeadSize &&
         std::has_single_bit(static_cast<std::uint64_t>(columns.value()));
}

bool is_norm_of_rows(const fusion::Step& step) {
  return route_of(step) == Route::Normalize && !has_anchor<ir::Softmax>(step);
}

/// As where a norm's result is both a residual and the input of a product of bytes.
bool quantizes_whole_rows(const fusion::Follower& follower, const fusion::Step& leader) {
  return dtype_size(follower.body.code.back().storage) == 1 && follower.partner_distance == 0 &&
         follower.body.columns == leader.body.columns;
}

class CudaTarget final : public fusion::Target {
 public:
  CudaTarget(const Gpu& gpu, PackedWeights& weights, ir::Conditions& conditions)
      : gpu_(gpu), weights_(weights), conditions_(conditions) {}

  [[nodiscard]] int route(const ir::Graph& graph, const ir::Node& anchor) const override {
    return static_cast<int>(route_for(graph, anchor));
  }

  [[nodiscard]] ir::ValueId operand(const ir::Graph& graph, const ir::Node& anchor,
                                    std::size_t position) const override {
    const auto bytes = multiplied_bytes(graph, anchor);
    return bytes ? bytes->at(position) : anchor.inputs[position];
  }

  [[nodiscard]] fusion::Epilogue epilogue(const ir::Graph& graph,
                                          const ir::Node& anchor) const override {
    if (route_for(graph, anchor) == Route::Recurrence) {
      return fusion::Epilogue::None;
    }
    return is_library(route_for(graph, anchor)) ? fusion::Epilogue::Separate
                                                : fusion::Epilogue::Fused;
  }

  [[nodiscard]] bool reads(const ir::Graph& graph, const ir::Node& anchor, std::size_t position,
                           const fusion::View& view) const override {
    switch (route_for(graph, anchor)) {
      case Route::Window:
      case Route::NarrowGroups:
        return position > 0 || view.strides.back() == 1;
      case Route::Gemm:
      case Route::MixedGemm:
      case Route::Gemv:
      case Route::FewRows:
        return position == 0
                   ? is_in_chunks(view) || !is_multiple(view.dims.back(), chunk_width(view))
                   : reads_weights(graph, anchor, position, view);
      case Route::FloatGemm:
        return position == 0 || reads_weights(graph, anchor, position, view);
      case Route::ExpertGemv:
      case Route::ExpertGemm:
      case Route::ExpertFloatGemm:
        if (position == 0) {
          return is_in_chunks(view);
        }
        return (view.is_dense() && view.offset == 0) ||
               (position + 1 < anchor.inputs.size() && is_weight(graph, anchor, position));
      case Route::Recurrence:
        return position < ir::Recurrence::kStates
                   ? position > ir::Recurrence::kKeys || view.strides.back() == 1
                   : view.is_dense();
      case Route::TiledAttention:
      case Route::QueryAttention:
        return position == 3 || is_in_chunks(view);
      case Route::PagedAttention:
        return (position == 0 || view.is_dense()) &&
               (position > ir::PagedAttention::kValues || pack_width(view, 8) == 8);
      case Route::Cublas:
        return matrix_layout(view).has_value();
      case Route::Cudnn:
      case Route::Cufft:
        return view.is_dense() && is_multiple(view.offset, chunk_width(view));
      case Route::Pointwise:
      case Route::Normalize:
      case Route::GroupNorm:
      case Route::Reduce:
      case Route::Scan:
      case Route::Sort:
      case Route::Eliminate:
      case Route::Distance:
      case Route::FloatAttention:
        break;
    }
    return true;
  }

  [[nodiscard]] bool writes_in_parts(const ir::Node& node, bool /*is_stored*/) const override {
    return node.inputs.size() > kMaxInlinedParts;
  }

  [[nodiscard]] bool holds_operands(const ir::Graph& graph, const ir::Node& node) const override {
    return fusion::joins_channels(graph, node);
  }

  [[nodiscard]] bool crops() const override { return true; }

  [[nodiscard]] bool gathers_from_formulas() const override { return true; }

  [[nodiscard]] bool runs_as_group_norm(const ir::Graph& graph,
                                        const ir::Node& anchor) const override {
    return route_for(graph, anchor) == Route::GroupNorm;
  }

  /// With more rows, every block would normalize them all, which takes longer than a kernel does.
  [[nodiscard]] bool takes_in_norm(const fusion::Step& step) const override {
    return route_of(step) == Route::Gemv;
  }

  [[nodiscard]] bool leads(const fusion::Step& step) const override {
    const Route route = route_of(step);
    return route == Route::Gemv || route == Route::FewRows || route == Route::ExpertGemv ||
           route == Route::ExpertGemm ||
           (route == Route::Gemm && !has_anchor<ir::Convolution>(step) &&
            ir::is_float(step.result.dtype)) ||
           is_norm_of_rows(step);
  }

  [[nodiscard]] bool takes_in(const fusion::Step& leader,
                              const fusion::Follower& follower) const override {
    const Route route = route_of(leader);
    if (route == Route::Gemv || route == Route::FewRows || route == Route::ExpertGemv) {
      return true;
    }
    const auto is_in_groups = [&](std::int64_t width) {
      return follower.first_column % width == 0 && follower.partner_distance % width == 0 &&
             is_multiple(follower.body.columns, width) && is_multiple(leader.body.columns, width);
    };
    if (route == Route::Normalize) {
      const bool rotates = is_norm_of_heads(leader) && is_in_groups(kFollowerWidth) &&
                           follower.partner_distance * 2 == leader.body.columns;
      return rotates || quantizes_whole_rows(follower, leader);
    }
    if (route == Route::ExpertGemm || surely_at_most(leader.body.rows, kMaxShortRows)) {
      return is_in_groups(kFollowerWidth);
    }
    // The tensor cores of a large product would wait for a follower's loads.
    const std::vector<fusion::Instruction>& code = follower.body.code;
    return is_in_groups(kStripColumns) && follower.partner_distance > 0 &&
           std::ranges::count(code, fusion::InstructionKind::Load, &fusion::Instruction::kind) == 0;
  }

  [[nodiscard]] bool takes_in_trailers(std::span<const fusion::Step> trailers) const override {
    return fit_in_one_block(trailers);
  }

  [[nodiscard]] bool heeds_checks(const fusion::Step& step) const override {
    return !is_library(route_of(step));
  }

 private:
  [[nodiscard]] Route route_for(const ir::Graph& graph, const ir::Node& anchor) const {
    if (const std::optional<Route> route = find_route(graph, anchor, gpu_, weights_, conditions_)) {
      return *route;
    }
    throw UnsupportedError(
        ir::text("The cuda device has no kernel for ", op_name(anchor.op), " ", anchor.type));
  }

  const Gpu& gpu_;
  PackedWeights& weights_;
  ir::Conditions& conditions_;
};

}  // namespace

ir::Graph optimize(const ir::Graph& graph, const passes::Evaluator& evaluate) {
  ir::Graph result =
      passes::optimize(passes::widen_scatters(graph), evaluate, passes::Bytes::OnTensorCores);
  if (const std::optional<ir::Graph> transposed = absorb_upsampling(result)) {
    result = passes::simplify(passes::split_phases(*transposed));
    result = passes::simplify(passes::fold_constants(result, evaluate));
  }
  result = split_wide_heads(merge_patch_rows(fusion::nest_concats(result)));
  return absorb_recurrence_operands(passes::split_scans(result));
}

fusion::Schedule make_schedule(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                               const Gpu& gpu, PackedWeights& weights, ir::Conditions& conditions) {
  const auto has_kernel = [&](const ir::Graph& owner, const ir::Node& node) {
    return find_route(owner, node, gpu, weights, conditions).has_value();
  };
  const ir::Graph expanded = recipes::symmetrize_spectra(
      recipes::expand_composites(passes::recognize_float8_matmuls(graph, kMaxFewRows), has_kernel));
  return fusion::make_schedule(fusion::recognize_group_norms(expanded, suits_group_norm),
                               CudaTarget(gpu, weights, conditions), reuses);
}

}  // namespace envoi::cuda
