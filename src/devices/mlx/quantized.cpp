// QuantizedMatmul as MLX's own, which reads the stored codes as they are. It wants a scale and a
// bias in the type of the rows. Those are made in each call, so that only our scales take memory.
//
// On CUDA that kernel takes a minute to compile, and four times as long as cuBLAS to run. There the
// weights are expanded for each call instead.

#include <numeric>

#include "devices/mlx/kernel_source.h"
#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr int kSmallestGroup = 32;
constexpr int kLargestGroup = 128;

/// A thread expands 8 weights, and stores them together.
constexpr const char* kExpansion = R"(
  const size_t run = size_t(ROW_BLOCK) * codes_shape[1] / BITS + THREAD;
  if (THREAD < codes_shape[1] / BITS) {
    const size_t group = run * 8 / GROUP;
    const float scale = float(scales[group]);
    const float zero = HAS_ZEROS ? float(zeros[group]) : float(1 << (BITS - 1));
    const unsigned int* words = (const unsigned int*)codes + run * BITS / 4;
    struct alignas(16) Run { RESULT values[8]; } expanded;
    #pragma unroll
    for (int at = 0; at < 8; ++at) {
      const unsigned int code = (words[at * BITS / 32] >> (at * BITS % 32)) & ((1u << BITS) - 1u);
      expanded.values[at] = RESULT((FLOAT_OF_BITS(code | 0x4b000000u) - (8388608.0f + zero)) * scale);
    }
    ((Run*)result)[run] = expanded;
  }
)";

}  // namespace

bool has_quantized_kernel(const ir::Graph& graph, const ir::Node& node) {
  return ir::group_size(graph, node) % kSmallestGroup == 0 && ir::has_constant_weights(graph, node);
}

mx::array expand_on_cuda(const mx::array& x, std::span<const mx::array> parts, std::int64_t bits) {
  constexpr int kThreads = 256;
  static const mx::fast::CustomKernelFunction kernel =
      make_kernel("envoi_expand", {"codes", "scales", "zeros"}, kExpansion);
  mx::Shape shape = parts[0].shape();
  shape.back() = x.shape(-1);
  const mx::array codes = mx::reshape(parts[0], {shape.size() > 2 ? shape[0] : 1, -1});
  const KernelConstants constants = {{"BITS", to_int(bits)},
                                     {"GROUP", x.shape(-1) / parts[1].shape(-1)},
                                     {"HAS_ZEROS", parts.size() > 2},
                                     {"RESULT", x.dtype()}};
  return kernel({codes, parts[1], parts.back()}, {shape}, {x.dtype()},
                {codes.shape(1) / to_int(bits), codes.shape(0), 1}, {kThreads, 1, 1}, constants,
                std::nullopt, false, {})[0];
}

AffineWeights to_affine(const mx::array& x, std::span<const mx::array> parts, std::int64_t bits) {
  const int stored_group = x.shape(-1) / parts[1].shape(-1);
  const int group = std::gcd(stored_group, kLargestGroup);
  const bool has_zeros = parts.size() > 2;
  // A bias that is rounded to a half type errs alike for a whole group, and so adds up. Without
  // zeros it is a power of two times the scale, and exact.
  const mx::Dtype dtype = on_gpu() && !has_zeros ? x.dtype() : mx::float32;
  const mx::array scales = mx::astype(parts[1], dtype);
  const mx::array biases = has_zeros ? -mx::astype(parts[2], dtype) * scales
                                     : number(-(1 << (bits - 1)), scales) * scales;
  const auto for_each_group = [&](const mx::array& numbers) {
    return mx::repeat(numbers, stored_group / group, -1);
  };
  return {mx::view(parts[0], mx::uint32), for_each_group(scales), for_each_group(biases), group};
}

mx::array quantized_matmul(const ir::QuantizedMatmul& op, const Arrays& operands) {
  const mx::array& x = operands[0];
  const std::span parts = std::span(operands).subspan(1);
  if (on_cuda()) {
    return mx::matmul(x, mx::transpose(expand_on_cuda(x, parts, op.bits)));
  }
  const auto [codes, scales, biases, group] = to_affine(x, parts, op.bits);
  const mx::array product =
      mx::quantized_matmul(mx::reshape(mx::astype(x, scales.dtype()), {-1, x.shape(-1)}), codes,
                           scales, biases, /*transpose=*/true, group, to_int(op.bits));
  mx::Shape shape = x.shape();
  shape.back() = scales.shape(0);
  return mx::reshape(product, shape);
}

}  // namespace envoi::mlx_device
