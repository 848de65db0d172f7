// QuantizedMatmul as MLX's own, which reads the stored codes as they are.

#include <mlx/transforms.h>

#include <numeric>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr std::int64_t kSmallestGroup = 32;
constexpr std::int64_t kLargestGroup = 128;

}  // namespace

bool has_quantized_kernel(const ir::Graph& graph, const ir::Node& node) {
  return ir::group_size(graph, node) % kSmallestGroup == 0 && ir::has_constant_weights(graph, node);
}

AffineForm affine_form(const ir::Graph& graph, const ir::Node& node) {
  const std::int64_t group = ir::group_size(graph, node);
  // A bias that is rounded to a half type errs alike for a whole group, and so adds up. Without
  // zeros it is a power of two times the scale, and exact.
  const bool keeps_type = on_gpu() && node.inputs.size() == 3;
  return {.bits = node.as<ir::QuantizedMatmul>()->bits,
          .repeats = group / std::gcd(group, kLargestGroup),
          .dtype = keeps_type ? node.type.dtype : DType::Float32};
}

Arrays scales_and_biases(const AffineForm& form, const Arrays& scales_and_zeros) {
  const mx::array scales = to_compute_type(scales_and_zeros[0]);
  const mx::array zeros = scales_and_zeros.size() > 1 ? mx::astype(scales_and_zeros[1], mx::float32)
                                                      : number(1 << (form.bits - 1), scales);
  Arrays results = {scales, -zeros * scales};
  for (mx::array& result : results) {
    result = mx::repeat(result, to_int(form.repeats), 1);
    result = mx::contiguous(mx::astype(result, to_mlx(form.dtype)));
  }
  mx::eval(results);
  return results;
}

mx::array quantized_matmul(const ir::QuantizedMatmul& op, const Arrays& operands) {
  const mx::array& scales = operands.end()[-2];
  const int depth = operands[0].shape(-1);
  const mx::array rows = mx::reshape(mx::astype(operands[0], scales.dtype()), {-1, depth});
  const mx::array product =
      mx::quantized_matmul(rows, mx::view(operands[1], mx::uint32), scales, operands.back(),
                           /*transpose=*/true, depth / scales.shape(1), to_int(op.bits));
  mx::Shape shape = operands[0].shape();
  shape.back() = scales.shape(0);
  return mx::reshape(product, shape);
}

}  // namespace envoi::mlx_device
