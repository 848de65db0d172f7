#include "devices/mlx/attention.h"

#include <mlx/fast.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <limits>
#include <string_view>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Metal's attention multiplies the mask by log2(e), which must not turn a finite value into -inf.
/// This value still absorbs any score, as the lowest float does.
constexpr double kLowestFiniteMask = -1e38;

/// Between the IR's [B, L, H, D] and MLX's [B, H, L, D].
mx::array swap_heads(const mx::array& x) {
  return mx::swapaxes(x, 1, 2);
}

Arrays widened(Arrays operands) {
  std::ranges::transform(operands, operands.begin(), to_compute_type);
  return operands;
}

mx::array attend_by_library(const Arrays& in, double scale, const Sight& sight) {
  return mx::fast::scaled_dot_product_attention(
      in[0], in[1], in[2], static_cast<float>(scale), sight.window > 0 ? sight.window : -1,
      sight.is_causal ? "causal" : "", sight.mask,
      in.size() > 3 ? std::optional(in[3]) : std::nullopt);
}

bool is_fused(const mx::array& result) {
  return std::string_view(result.primitive().name()) == "ScaledDotProductAttention";
}

mx::array attend_with_cap(const Arrays& in, double scale, const Sight& sight, double soft_cap) {
  const mx::array& q = in[0];
  // The heads of a group are stacked as rows, so that keys and values are not repeated.
  const auto by_group = [&](const mx::array& x) {
    return mx::reshape(x, {q.shape(0), in[1].shape(1), -1, x.shape(3)});
  };
  const auto by_head = [&](const mx::array& x) {
    return mx::reshape(x, {q.shape(0), q.shape(1), q.shape(2), -1});
  };
  mx::array scores = by_head(mx::matmul(by_group(q), mx::swapaxes(in[1], 2, 3)));
  scores = mx::tanh(scores * number(scale / soft_cap, q)) * number(soft_cap, q);
  if (sight.mask) {
    scores = mx::where(*sight.mask, scores, number(-kInfinity, q));
  }
  return by_head(mx::matmul(by_group(mx::astype(row_softmax(scores), mx::float32)), in[2]));
}

mx::array with_causal_mask(const std::optional<mx::array>& mask, int queries, int keys) {
  mx::array visible = mx::tri(queries, keys, 0, mx::bool_);
  if (!mask) {
    return visible;
  }
  return mask->dtype() == mx::bool_ ? visible && *mask
                                    : mx::where(visible, *mask, number(-kInfinity, *mask));
}

/// What MLX gives for a query that sees no key depends on which of its kernels runs.
mx::array with_unseeing_as(double value, const mx::array& sees_a_key, const mx::array& result) {
  return mx::where(sees_a_key, result, number(value, result));
}

/// The part of a cache that a call's queries see.
struct Reach {
  int first = 0;
  int end = 0;
  Sight sight;
  /// Only if some query may see none.
  std::optional<mx::array> sees_a_key = std::nullopt;
};

Reach find_reach(std::span<const std::int64_t> positions, int queries, int keys,
                 std::int64_t window) {
  const auto [least, most] = std::ranges::minmax(positions);
  const auto in_cache = [&](std::int64_t key) {
    return static_cast<int>(std::clamp<std::int64_t>(key, 0, keys - 1));
  };
  Reach reach{.first = window > 0 && least >= window ? in_cache(least - window + 1) : 0,
              .end = in_cache(most) + 1};
  bool is_one_run = least >= 0 && most < keys;
  for (std::size_t at = 0; is_one_run && at < positions.size(); ++at) {
    is_one_run = positions[at] == least + static_cast<std::int64_t>(at % queries);
  }
  if (is_one_run) {
    reach.sight = causal_sight(queries, reach.end - reach.first, window);
    return reach;
  }
  const int batch = to_int(std::ssize(positions) / queries);
  const mx::array position = copy_to_mlx(positions.data(), {batch, 1, queries, 1}, mx::int64);
  const mx::array key = mx::astype(mx::arange(reach.first, reach.end), mx::int64);
  mx::array visible = key <= position;
  if (window > 0) {
    visible = visible && position - key < mx::array(window, mx::int64);
  }
  reach.sight.mask = visible;
  reach.sees_a_key = mx::any(visible, -1, /*keepdims=*/true);
  return reach;
}

}  // namespace

Sight causal_sight(int queries, int keys, std::int64_t window) {
  return {.is_causal = queries > 1, .window = window < keys ? static_cast<int>(window) : 0};
}

Sight as_mask(const Sight& sight, int queries, int keys) {
  if (!sight.is_causal) {
    return sight;
  }
  const auto up_to = [&](int diagonal) { return mx::tri(queries, keys, diagonal, mx::bool_); };
  const mx::array is_past = up_to(keys - queries);
  return {.mask = sight.window == 0 ? is_past : is_past != up_to(keys - queries - sight.window)};
}

mx::array attend(const Arrays& operands, double scale, const Sight& sight, double soft_cap) {
  if (soft_cap > 0) {
    return attend_with_cap(widened(operands), scale, sight, soft_cap);
  }
  // MLX's own window has been checked only on CUDA.
  if (sight.window > 0 && sight.is_causal && !on_cuda()) {
    return attend(operands, scale, as_mask(sight, operands[0].shape(2), operands[1].shape(2)));
  }
  // Without a fused kernel for the shape, MLX would round the scores to the type of q.
  if (on_gpu() && operands[0].itemsize() == 2) {
    if (mx::array result = attend_by_library(operands, scale, sight); is_fused(result)) {
      return result;
    }
  }
  return attend_by_library(widened(operands), scale, sight);
}

mx::array attention(const ir::Attention& op, const Arrays& operands) {
  Arrays in = {swap_heads(operands[0]), swap_heads(operands[1]), swap_heads(operands[2])};
  if (op.wide_weights) {
    in = widened(in);
  }
  std::optional<mx::array> mask;
  if (operands.size() > 3) {
    mask = operands[3];
  }
  // MLX lines its causal diagonal up with the last key, which is the IR's only in a square.
  if (!mask && (!op.causal || in[0].shape(2) == in[1].shape(2))) {
    return swap_heads(attend(in, op.scale, {.is_causal = op.causal}));
  }
  mx::array full_mask =
      op.causal || !mask ? with_causal_mask(mask, in[0].shape(2), in[1].shape(2)) : *mask;
  mx::array visible = full_mask;
  if (full_mask.dtype() != mx::bool_) {
    visible = full_mask != number(-kInfinity, full_mask);
    const mx::array lowest = number(kLowestFiniteMask, full_mask);
    full_mask = mx::where(visible, mx::maximum(full_mask, lowest), full_mask);
  }
  const double unseen = op.zero_masked_rows ? 0 : std::numeric_limits<double>::quiet_NaN();
  return swap_heads(with_unseeing_as(unseen, mx::any(visible, -1, /*keepdims=*/true),
                                     attend(in, op.scale, {.mask = full_mask})));
}

mx::array cached_attention(const ir::Node& node, Call& call) {
  const ir::CachedAttention& op = *node.as<ir::CachedAttention>();
  Arrays in = call[std::span(node.inputs).first(3)];
  const int keys = in[1].shape(1);
  const Reach& reach = call.shared({node.inputs[3], keys, op.window}, [&] {
    return find_reach(call.read(node.inputs[3]), in[0].shape(1), keys, op.window);
  });
  for (mx::array& cache : std::span(in).subspan(1)) {
    mx::Shape stop = cache.shape();
    stop[1] = reach.end;
    cache = mx::slice(cache, {0, reach.first, 0, 0}, stop);
  }
  std::ranges::transform(in, in.begin(), swap_heads);
  const mx::array result = attend(in, op.scale, reach.sight);
  return swap_heads(reach.sees_a_key ? with_unseeing_as(0, *reach.sees_a_key, result) : result);
}

}  // namespace envoi::mlx_device
