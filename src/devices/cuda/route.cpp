#include "devices/cuda/route.h"

#include <algorithm>
#include <limits>

#include "devices/cuda/generate/group_norm.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"
#include "fusion/group_norm.h"
#include "fusion/views.h"
#include "passes/affine.h"
#include "passes/float8_products.h"
#include "passes/integer_products.h"

namespace envoi::cuda {
namespace {

using passes::kMaxSpatialAxes;

/// The input channels of a group. With more, the tensor cores are quicker.
constexpr std::int64_t kMaxNarrowGroup = 12;
/// Our GEMM splits the depth over one cluster at most, and cuBLASLt over the whole GPU.
constexpr std::int64_t kMaxGemmDepth = 1 << 17;
constexpr std::int64_t kMaxLibrarySize = std::numeric_limits<std::int32_t>::max();
/// A shorter vector would leave most of a warp idle.
constexpr std::int64_t kMinGemvDepth = 64;
/// With more pairs of a row and an expert, many would read the same weights again.
constexpr std::int64_t kMaxExpertGemvs = 64;

using OptionalRoute = std::optional<Route>;

OptionalRoute if_true(bool condition, Route route) {
  return condition ? OptionalRoute(route) : std::nullopt;
}

std::optional<fusion::View> view_of(const ir::Graph& graph, const ir::Node& anchor,
                                    std::size_t position) {
  return fusion::strided_view(graph, anchor.inputs[position],
                              fusion::operand_shape(graph, anchor, position));
}

/// A route for each anchor. There is no catch-all, so a new one does not compile without its own.
class Router {
 public:
  Router(const ir::Graph& graph, const ir::Node& node, const Gpu& gpu, PackedWeights& weights,
         ir::Conditions& conditions)
      : graph_(graph),
        node_(node),
        dtype_(node.type.dtype),
        gpu_(gpu),
        weights_(weights),
        conditions_(conditions) {}

  OptionalRoute operator()(const ir::Reduce& /*op*/) const { return Route::Reduce; }
  OptionalRoute operator()(const ir::Scan& /*op*/) const { return Route::Scan; }
  OptionalRoute operator()(const ir::ArgSort& /*op*/) const { return Route::Sort; }
  OptionalRoute operator()(const ir::TopK& /*op*/) const { return Route::Sort; }
  OptionalRoute operator()(const ir::Softmax& /*op*/) const { return Route::Normalize; }
  OptionalRoute operator()(const ir::RmsNorm& /*op*/) const { return Route::Normalize; }
  OptionalRoute operator()(const ir::Eliminate& /*op*/) const { return Route::Eliminate; }
  OptionalRoute operator()(const ir::Attention& /*op*/) const { return attention(false); }
  OptionalRoute operator()(const ir::CachedAttention& /*op*/) const { return attention(true); }
  OptionalRoute operator()(const ir::Recurrence& /*op*/) const { return Route::Recurrence; }
  OptionalRoute operator()(const ir::PagedRecurrence& /*op*/) const { return Route::Recurrence; }
  OptionalRoute operator()(const ir::NotAnchor auto& /*op*/) const { return std::nullopt; }

  OptionalRoute operator()(const ir::PagedAttention& op) const {
    const bool has_whole_tiles = operand(op.kKeys)[2].value() % 16 == 0;
    return if_true(has_heads_in_packs() && has_whole_tiles, Route::PagedAttention);
  }

  OptionalRoute operator()(const ir::LayerNorm& /*op*/) const {
    const std::optional<ir::ValueId> view = fusion::find_grouping_view(graph_, node_);
    return view && suits_group_norm(graph_[graph_[*view].inputs[0]].type) ? Route::GroupNorm
                                                                          : Route::Normalize;
  }

  OptionalRoute operator()(const ir::Distance& /*op*/) const {
    return if_true(dtype_ == DType::Float32, Route::Distance);
  }

  /// cuFFT may transform two real signals as one complex one, and a NaN in either then reaches
  /// both.
  OptionalRoute operator()(const ir::Fft& op) const {
    const std::size_t own_axes = op.lengths.size() + (op.takes_pairs() ? 1 : 0);
    const ir::Size signals = ir::product(std::span(operand(0)).first(operand(0).size() - own_axes));
    if ((op.takes_pairs() && op.gives_pairs()) || signals == 1) {
      return Route::Cufft;
    }
    // The recipe mirrors part of the spectrum, which must not be empty in only some calls.
    if (const ir::Size& length = op.lengths.back();
        !length.is_literal() && !conditions_.assume_at_most(3, length)) {
      throw ir::NotLiteral(length);
    }
    return std::nullopt;
  }

  OptionalRoute operator()(const ir::Pool& op) const {
    return if_true(op.window.size() <= kMaxSpatialAxes, Route::Window);
  }

  OptionalRoute operator()(const ir::Matmul& /*op*/) const {
    if (!ir::is_float(dtype_)) {
      return std::nullopt;
    }
    if (const OptionalRoute route = streaming_route()) {
      return route;
    }
    if (has_narrowed_weights()) {
      return Route::MixedGemm;
    }
    if (!suits_tensor_cores() || operand(1).size() != 2 || !is_literal(operand(1))) {
      return Route::Cublas;
    }
    const bool is_deep = operand(1)[0].value() > kMaxGemmDepth;
    const bool is_ours = is_weight(graph_, node_, 1) || (has_columns_in_chunks() && !is_deep);
    return is_ours ? Route::Gemm : Route::Cublas;
  }

  OptionalRoute operator()(const ir::QuantizedMatmul& op) const {
    if (op.rounds_rows) {
      return std::nullopt;
    }
    if (const OptionalRoute route = streaming_route()) {
      return route;
    }
    return ir::is_half(dtype_) && group_size(graph_, node_) % 8 == 0 ? Route::Gemm
                                                                     : Route::FloatGemm;
  }

  OptionalRoute operator()(const ir::GatherMatmul& op) const {
    const ir::Dims weights = ir::to_dims(operand(1));
    const std::int64_t depth = operand(0).back().value();
    if (weights[0] > kMaxExperts || op.rounds_rows) {
      return std::nullopt;
    }
    // Each expert's numbers must start at a whole word.
    const auto starts_at_words = [&](ir::ValueId part) {
      return weights[1] * graph_[part].type.shape.back().value() % 4 == 0;
    };
    const bool is_aligned = op.format.is_plain()
                                ? depth % 8 == 0
                                : group_size(graph_, node_) % 8 == 0 &&
                                      std::ranges::all_of(weights_of(node_), starts_at_words);
    if (!is_aligned) {
      return Route::ExpertFloatGemm;
    }
    const ir::Size pairs = floor_divide(node_.type.elements(), weights[1]);
    if (surely_at_most(pairs, kMaxExpertGemvs) && suits_gemv(dtype_, depth) &&
        has_weights_in_chunks()) {
      return Route::ExpertGemv;
    }
    return ir::is_half(dtype_) ? Route::ExpertGemm : Route::ExpertFloatGemm;
  }

  OptionalRoute operator()(const ir::Convolution& op) const {
    const bool is_spread = std::ranges::any_of(op.input_dilations, [](auto d) { return d != 1; });
    if (!ir::is_float(dtype_) || is_spread || op.strides.size() > kMaxSpatialAxes) {
      return std::nullopt;
    }
    if (operand(0).back() == op.groups && node_.type.shape.back() == op.groups) {
      return Route::Window;
    }
    const bool is_narrow = op.groups > 1 && operand(1).back().value() <= kMaxNarrowGroup;
    if (suits_tensor_cores() && !is_narrow) {
      return Route::Gemm;
    }
    if (ir::is_half(dtype_)) {
      return Route::NarrowGroups;
    }
    return if_true(op.before == op.after && dtype_ != DType::Float64 &&
                       conditions_.assume_at_most(node_.type.elements(), kMaxLibrarySize) &&
                       conditions_.assume_at_most(ir::product(operand(0)), kMaxLibrarySize),
                   Route::Cudnn);
  }

 private:
  [[nodiscard]] const ir::Shape& operand(std::size_t position) const {
    return graph_[node_.inputs[position]].type.shape;
  }

  /// Most other GPUs do three TF32 products no faster than one in float32.
  [[nodiscard]] bool suits_tensor_cores() const {
    return ir::is_half(dtype_) || (dtype_ == DType::Float32 && gpu_.has_wgmma());
  }

  [[nodiscard]] bool has_narrowed_weights() const {
    if (!node_.is<ir::Matmul>() || dtype_ != DType::Float32 || operand(1).size() != 2 ||
        !is_weight(graph_, node_, 1) || !suits_narrowing(operand(1)[0].value())) {
      return false;
    }
    const ir::Node& stored = graph_[fusion::skip_plain_views(graph_, node_.inputs[1])];
    return weights_.narrow(stored.as<ir::Constant>()->weight) != nullptr;
  }

  /// For a product whose time is that of reading its weights.
  [[nodiscard]] OptionalRoute streaming_route() const {
    const ir::Shape& shape = node_.type.shape;
    const ir::Size rows = ir::product(std::span(shape).first(shape.size() - 1));
    const bool has_few_rows =
        surely_at_most(rows, kMaxFewRows) && (ir::is_half(dtype_) || has_narrowed_weights());
    if (rows != 1 && !has_few_rows) {
      return std::nullopt;
    }
    for (std::size_t position = 1; position < node_.inputs.size(); ++position) {
      if (operand(position).size() != 2 || !is_weight(graph_, node_, position)) {
        return std::nullopt;
      }
    }
    const std::int64_t depth = operand(0).back().value();
    return if_true(suits_gemv(dtype_, depth) && has_weights_in_chunks(),
                   rows == 1 ? Route::Gemv : Route::FewRows);
  }

  /// Whether a GEMV can take a product's weights a chunk at a time.
  [[nodiscard]] bool has_weights_in_chunks() const {
    const std::int64_t depth = operand(0).back().value();
    const ir::NumberFormat format = format_of(node_.op);
    if (format.is_plain()) {
      return depth * 8 * static_cast<std::int64_t>(dtype_size(dtype_)) % kChunkBits == 0;
    }
    const std::int64_t chunk = chunk_depth(format);
    const std::int64_t group = group_size(graph_, node_);
    if (2 * group != chunk) {
      return group % chunk == 0;
    }
    // The two groups of a chunk must have their numbers in one word, and share their block.
    const ir::Type& scales = graph_[weights_of(node_)[format.kScales]].type;
    const std::int64_t blocks =
        format.has_blocks ? operand(1 + format.block_scales()).back().value() : 1;
    return dtype_size(scales.dtype) <= 2 && depth / blocks % chunk == 0;
  }

  /// Whether the tensor-core kernel can get a matmul's right operand in chunks along its depth.
  [[nodiscard]] bool has_columns_in_chunks() const {
    std::optional<fusion::View> view = view_of(graph_, node_, 1);
    if (!view) {
      return false;
    }
    std::ranges::reverse(view->dims);
    std::ranges::reverse(view->strides);
    return is_in_chunks(*view);
  }

  [[nodiscard]] std::int64_t widest_head() const {
    return std::max(operand(0).back().value(), node_.type.shape.back().value());
  }

  [[nodiscard]] bool has_heads_in_packs(std::int64_t most_keys = kMaxPackedHeadSize) const {
    const std::int64_t keys = operand(0).back().value();
    const std::int64_t values = node_.type.shape.back().value();
    return keys <= most_keys && values <= kMaxPackedHeadSize && keys % 8 == 0 && values % 8 == 0;
  }

  [[nodiscard]] OptionalRoute attention(bool is_cached) const {
    if (dtype_ == DType::Float64) {
      return std::nullopt;
    }
    const bool is_in_packs = has_heads_in_packs();
    if (is_in_packs && operand(0)[1] == 1) {
      return Route::QueryAttention;
    }
    if (widest_head() <= kMaxFloatHeadSize || (is_in_packs && ir::is_half(dtype_))) {
      return is_in_packs ? Route::TiledAttention : Route::FloatAttention;
    }
    if (!is_cached && ir::is_half(dtype_) && has_heads_in_packs(kMaxHalfKeySize)) {
      return Route::TiledAttention;
    }
    // The recipe would read the whole cache.
    return if_true(is_in_packs && is_cached, Route::QueryAttention);
  }

  const ir::Graph& graph_;
  const ir::Node& node_;
  DType dtype_;
  const Gpu& gpu_;
  PackedWeights& weights_;
  ir::Conditions& conditions_;
};

}  // namespace

std::optional<Route> find_route(const ir::Graph& graph, const ir::Node& node, const Gpu& gpu,
                                PackedWeights& weights, ir::Conditions& conditions) {
  if (multiplied_bytes(graph, node)) {
    return Route::Gemm;
  }
  return std::visit(Router(graph, node, gpu, weights, conditions), node.op);
}

std::optional<std::array<ir::ValueId, 2>> multiplied_bytes(const ir::Graph& graph,
                                                           const ir::Node& node) {
  if (const auto product = passes::as_float8_product(graph, node)) {
    return std::array{product->codes, product->weights};
  }
  const auto product = passes::as_integer_product(graph, node);
  if (product && product->zero == 0 && passes::is_one_gemm(graph, node)) {
    return std::array{product->codes, product->weights};
  }
  return std::nullopt;
}

bool is_weight(const ir::Graph& graph, const ir::Node& anchor, std::size_t position) {
  if (!graph[fusion::skip_plain_views(graph, anchor.inputs[position])].is<ir::Constant>()) {
    return false;
  }
  const std::optional<fusion::View> view = view_of(graph, anchor, position);
  return view && is_literal(*view);
}

bool suits_gemv(DType dtype, std::int64_t depth) {
  return dtype != DType::Float64 && depth >= kMinGemvDepth &&
         depth * static_cast<std::int64_t>(dtype_size(dtype)) <= kMaxVectorBytes;
}

bool suits_narrowing(std::int64_t depth) {
  return depth >= kMinGemvDepth && depth * 16 % kChunkBits == 0;
}

}  // namespace envoi::cuda
