// QuantizedMatmul as MLX's own, which reads the stored codes as they are. It wants a scale and a
// bias in the type of the rows. Those are made in each call, so that only our scales take memory.

#include <numeric>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr int kSmallestGroup = 32;
constexpr int kLargestGroup = 128;

}  // namespace

bool has_quantized_kernel(const ir::Graph& graph, const ir::Node& node) {
  return ir::group_size(graph, node) % kSmallestGroup == 0 && ir::has_constant_weights(graph, node);
}

mx::array quantized_matmul(const ir::QuantizedMatmul& op, const Arrays& operands) {
  const int depth = operands[0].shape(-1);
  const int stored_group = depth / operands[2].shape(1);
  const int group = std::gcd(stored_group, kLargestGroup);
  const bool has_zeros = operands.size() > 3;
  // A bias that is rounded to a half type errs alike for a whole group, and so adds up. Without
  // zeros it is a power of two times the scale, and exact.
  const mx::Dtype dtype = on_gpu() && !has_zeros ? operands[0].dtype() : mx::float32;
  const mx::array scales = mx::astype(operands[2], dtype);
  const mx::array biases = has_zeros ? -mx::astype(operands[3], dtype) * scales
                                     : number(-(1 << (op.bits - 1)), scales) * scales;
  const auto for_each_group = [&](const mx::array& x) {
    return mx::repeat(x, stored_group / group, 1);
  };
  const mx::array product = mx::quantized_matmul(
      mx::reshape(mx::astype(operands[0], dtype), {-1, depth}), mx::view(operands[1], mx::uint32),
      for_each_group(scales), for_each_group(biases), /*transpose=*/true, group, to_int(op.bits));
  mx::Shape shape = operands[0].shape();
  shape.back() = scales.shape(0);
  return mx::reshape(product, shape);
}

}  // namespace envoi::mlx_device
