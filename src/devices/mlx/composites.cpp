#include <mlx/fast.h>
#include <mlx/fft.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// On its CPU, MLX's norms add a row up in one float32 sequence, whose error grows with the length.
constexpr std::int64_t kLongestCpuNorm = 4096;

/// Metal's attention multiplies the mask by log2(e), which must not turn a finite value into -inf.
/// This value still absorbs any score, as the lowest float does.
constexpr double kLowestFiniteMask = -1e38;

/// MLX's GPU kernels accumulate half types in float32, but its CPU kernels do not all.
mx::array to_kernel_type(const mx::array& x) {
  return on_gpu() ? x : to_compute_type(x);
}

/// Between the IR's [B, L, H, D] and MLX's [B, H, L, D].
mx::array swap_heads(const mx::array& x) {
  return mx::swapaxes(x, 1, 2);
}

mx::array with_causal_mask(const std::optional<mx::array>& mask, int queries, int keys) {
  mx::array visible = mx::tri(queries, keys, 0, mx::bool_);
  if (!mask) {
    return visible;
  }
  return mask->dtype() == mx::bool_ ? visible && *mask
                                    : mx::where(visible, *mask, number(-kInfinity, *mask));
}

}  // namespace

bool has_kernel(const ir::Graph& graph, const ir::Node& node) {
  const bool is_narrow_float = ir::compute_type(node.type.dtype) == DType::Float32;
  const auto has_norm = [&] {
    return is_narrow_float && (on_gpu() || node.type.shape.back().value() <= kLongestCpuNorm);
  };
  const auto cases = ir::Overloaded{
      [&](const ir::Matmul&) { return is_narrow_float; },
      [&](const ir::QuantizedMatmul&) { return has_quantized_kernel(graph, node); },
      [&](const ir::Convolution& op) {
        return is_narrow_float && op.strides.size() <= (op.groups == 1 ? 3U : 2U);
      },
      [](const ir::Pool&) { return false; }, [&](const ir::Softmax&) { return is_narrow_float; },
      [&](const ir::LayerNorm&) { return has_norm(); },
      [&](const ir::RmsNorm&) { return has_norm(); },
      [&](const ir::Attention&) { return is_narrow_float; },
      [&](const ir::CachedAttention&) { return is_narrow_float; },
      [](const ir::PagedAttention&) { return false; },
      // MLX's partition leaves ties open, and on its GPUs it is a whole sort.
      [](const ir::TopK&) { return false; }, [](const ir::Distance&) { return false; },
      // MLX's linear algebra runs only on its CPU.
      [](const ir::Eliminate&) { return false; },
      // Metal packs two real rows into one complex row, where a large value in one spoils the
      // other.
      [](const ir::Fft& op) { return !on_gpu() || (op.takes_pairs() && op.gives_pairs()); },
      [](const ir::NotComposite auto&) { return true; }};
  return std::visit(cases, node.op);
}

mx::array fft(const ir::Fft& op, const mx::array& x) {
  const mx::array in =
      op.takes_pairs() ? mx::squeeze(mx::view(mx::contiguous(x), mx::complex64), -1) : x;
  const mx::Shape lengths = to_mlx(op.lengths);
  std::vector<int> axes(lengths.size());
  std::iota(axes.begin(), axes.end(), -to_int(std::ssize(lengths)));
  // By this convention it is the forward transform that is scaled.
  constexpr auto kUnscaledInverse = mx::fft::FFTNorm::Forward;
  const auto as_pairs = [](const mx::array& z) {
    return mx::view(mx::expand_dims(z, -1), mx::float32);
  };
  switch (op.kind) {
    case ir::FftKind::Forward:
      return as_pairs(mx::fft::fftn(in, lengths, axes));
    case ir::FftKind::Inverse:
      return as_pairs(mx::fft::ifftn(in, lengths, axes, kUnscaledInverse));
    case ir::FftKind::RealForward:
      return as_pairs(mx::fft::rfftn(in, lengths, axes));
    case ir::FftKind::RealInverse:
      break;
  }
  return mx::fft::irfftn(in, lengths, axes, kUnscaledInverse);
}

mx::array matmul(const Arrays& operands) {
  return mx::matmul(to_kernel_type(operands[0]), to_kernel_type(operands[1]));
}

mx::array matmul_and_add(const Arrays& operands) {
  return mx::addmm(to_kernel_type(operands[2]), to_kernel_type(operands[0]),
                   to_kernel_type(operands[1]));
}

mx::array convolution(const ir::Convolution& op, const Arrays& operands) {
  return mx::conv_general(to_kernel_type(operands[0]), to_kernel_type(operands[1]),
                          to_ints(op.strides), to_ints(ir::to_dims(op.before)),
                          to_ints(ir::to_dims(op.after)), to_ints(op.dilations),
                          to_ints(op.input_dilations), to_int(op.groups));
}

mx::array row_softmax(const mx::array& x) {
  return mx::softmax(on_gpu() ? x : to_accurate_type(x), -1, /*precise=*/true);
}

mx::array layer_norm(const ir::LayerNorm& op, const Arrays& operands) {
  return mx::fast::layer_norm(to_kernel_type(operands[0]), to_kernel_type(operands[1]),
                              to_kernel_type(operands[2]), static_cast<float>(op.epsilon));
}

mx::array rms_norm(const ir::RmsNorm& op, const Arrays& operands) {
  return mx::fast::rms_norm(to_kernel_type(operands[0]), to_kernel_type(operands[1]),
                            static_cast<float>(op.epsilon));
}

mx::array attention(const ir::Attention& op, const Arrays& operands) {
  // Without a fused kernel for the shape MLX keeps scores in the type of q, where float16
  // overflows.
  const auto prepare = [&](const mx::array& x) {
    return x.dtype() == mx::float16 || op.wide_weights ? to_compute_type(x) : to_kernel_type(x);
  };
  const mx::array q = swap_heads(prepare(operands[0]));
  const mx::array k = swap_heads(prepare(operands[1]));
  const mx::array v = swap_heads(prepare(operands[2]));
  std::optional<mx::array> mask;
  if (operands.size() > 3) {
    mask = prepare(operands[3]);
  }
  // MLX lines its causal diagonal up with the last key, which is the IR's only in a square.
  const bool is_plain_causal = op.causal && !mask && q.shape(2) == k.shape(2);
  if (op.causal && !is_plain_causal) {
    mask = with_causal_mask(mask, q.shape(2), k.shape(2));
  }
  const auto attend = [&](const std::optional<mx::array>& with_mask) {
    return mx::fast::scaled_dot_product_attention(q, k, v, static_cast<float>(op.scale),
                                                  /*window_size=*/-1,
                                                  is_plain_causal ? "causal" : "", with_mask);
  };
  if (!mask) {
    return swap_heads(attend(std::nullopt));
  }

  mx::array visible = *mask;
  if (mask->dtype() != mx::bool_) {
    visible = *mask != number(-kInfinity, *mask);
    mask = mx::where(visible, mx::maximum(*mask, number(kLowestFiniteMask, *mask)), *mask);
  }
  // What MLX gives for a query that sees no key depends on which of its kernels runs.
  const double unseen = op.zero_masked_rows ? 0 : std::numeric_limits<double>::quiet_NaN();
  const mx::array sees_a_key = mx::any(visible, -1, /*keepdims=*/true);
  return swap_heads(mx::where(sees_a_key, attend(mask), number(unseen, q)));
}

mx::array cached_attention(const ir::CachedAttention& op, const Arrays& operands) {
  const int keys = std::min(operands.back().shape(0), operands[1].shape(1));
  const auto filled_part = [&](const mx::array& cache) {
    mx::Shape stop = cache.shape();
    stop[1] = keys;
    return mx::slice(cache, mx::Shape(stop.size(), 0), stop);
  };
  const mx::array position = mx::expand_dims(operands[3], std::vector{1, 3});
  const mx::array key = mx::astype(mx::arange(keys), mx::int64);
  mx::array visible = key <= position;
  if (op.window > 0) {
    visible = visible && position - key < mx::array(op.window, mx::int64);
  }
  return attention({.scale = op.scale, .zero_masked_rows = true},
                   {operands[0], filled_part(operands[1]), filled_part(operands[2]), visible});
}

}  // namespace envoi::mlx_device
