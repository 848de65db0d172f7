#include <algorithm>

#include "devices/mlx/operators.h"
#include "ir/print.h"

// Every call here on a float64 array names MLX's CPU, since its GPU has no such type.
namespace envoi::mlx_device {
namespace {

using ir::ElementOp;

constexpr mx::Device::DeviceType kCpu = mx::Device::cpu;

mx::array scalar(double value) {
  return mx::array(value, mx::float64);
}

mx::array convert(const mx::array& x, mx::Dtype dtype) {
  if (dtype == mx::float64) {
    return mx::astype(x, dtype, kCpu);
  }
  if (dtype == mx::bool_) {
    return mx::not_equal(x, scalar(0), kCpu);
  }
  const mx::Dtype step = mx::issubdtype(dtype, mx::floating) ? mx::float32 : mx::int64;
  const mx::array result = mx::astype(mx::astype(x, step, kCpu), dtype, kCpu);
  return dtype == mx::uint64
             ? mx::where(mx::less(x, scalar(0), kCpu), result, mx::astype(x, dtype, kCpu), kCpu)
             : result;
}

/// MLX's remainder takes the sign of the divisor, and is exact only where the signs agree.
mx::array truncated_remainder(const mx::array& a, const mx::array& b) {
  const mx::array magnitude = mx::remainder(mx::abs(a, kCpu), mx::abs(b, kCpu), kCpu);
  const mx::array is_negative = mx::less(mx::view(a, mx::int64, kCpu), mx::array(0), kCpu);
  return mx::where(is_negative, mx::negative(magnitude, kCpu), magnitude, kCpu);
}

/// For these two, `elementwise` reads the sign bit of a float32.
mx::array arithmetic(ElementOp op, const Arrays& in) {
  if (op == ElementOp::Fmod) {
    return truncated_remainder(in[0], in[1]);
  }
  return op == ElementOp::Atan2 ? mx::arctan2(in[0], in[1], kCpu) : elementwise(op, in, kCpu);
}

mx::array reduce(const ir::Reduce& op, const mx::array& x) {
  const std::vector<int> axes = to_ints(op.axes);
  constexpr bool kKeepAxes = true;
  switch (op.kind) {
    case ir::Reduction::Sum:
      return mx::sum(x, axes, kKeepAxes, kCpu);
    case ir::Reduction::Product:
      return mx::prod(x, axes, kKeepAxes, kCpu);
    case ir::Reduction::Minimum:
      return mx::min(x, axes, kKeepAxes, kCpu);
    default:
      return mx::max(x, axes, kKeepAxes, kCpu);
  }
}

mx::array scan(ir::Reduction kind, const mx::array& x) {
  constexpr bool kReverse = false;
  constexpr bool kInclusive = true;
  return kind == ir::Reduction::Sum ? mx::cumsum(x, -1, kReverse, kInclusive, kCpu)
                                    : mx::cumprod(x, -1, kReverse, kInclusive, kCpu);
}

mx::array move_bits(const ir::Node& node, Arrays operands) {
  for (mx::array& operand : operands) {
    if (operand.dtype() == mx::float64) {
      operand = mx::view(operand, mx::int64, kCpu);
    }
  }
  return mx::view(compute(node, operands), mx::float64, kCpu);
}

/// Products are left out: a model that has them in float64 would hardly use the GPU at all.
bool runs_in_float64(const ir::Node& node) {
  if (const auto* op = node.as<ir::Reduce>()) {
    return op->kind != ir::Reduction::ArgMinimum && op->kind != ir::Reduction::ArgMaximum;
  }
  if (const auto* op = node.as<ir::Scan>()) {
    return op->kind == ir::Reduction::Sum || op->kind == ir::Reduction::Product;
  }
  if (const auto* op = node.as<ir::Scatter>()) {
    return op->combine != ir::Combine::Minimum && op->combine != ir::Combine::Maximum;
  }
  return !node.is<ir::Matmul, ir::Convolution, ir::Attention, ir::CachedAttention,
                  ir::PagedAttention, ir::ArgSort, ir::TopK, ir::Eliminate, ir::Fft>();
}

}  // namespace

bool touches_float64(const ir::Graph& graph, const ir::Node& node) {
  const auto is_float64 = [&](ir::ValueId id) { return graph[id].type.dtype == DType::Float64; };
  return node.type.dtype == DType::Float64 || std::ranges::any_of(node.inputs, is_float64);
}

bool only_moves_bits(const ir::Node& node) {
  return node.is<ir::Permute, ir::Slice, ir::Strided, ir::Roll, ir::Pad, ir::Concat, ir::Gather>();
}

void require_float64_runs(const ir::Graph& graph) {
  for (const ir::Node& node : graph) {
    if (touches_float64(graph, node) && !runs_in_float64(node)) {
      throw UnsupportedError(ir::text("the mlx device has no float64 ", ir::to_string(node.op),
                                      ", since Apple's GPUs have no float64; use the cpu device, "
                                      "or export the model in float32"));
    }
  }
}

mx::array compute_in_float64(const ir::Node& node, const Arrays& in) {
  if (only_moves_bits(node)) {
    return move_bits(node, in);
  }
  const mx::Shape shape = to_mlx(node.type.shape);
  const auto cases = ir::Overloaded{
      [&](const ir::Elementwise& op) { return arithmetic(op.op, in); },
      [&](const ir::Cast& op) { return convert(in[0], to_mlx(op.dtype)); },
      [&](const ir::Bitcast& op) { return mx::view(in[0], to_mlx(op.dtype), kCpu); },
      [&](const ir::Reshape&) { return mx::reshape(in[0], shape, kCpu); },
      [&](const ir::Broadcast&) { return mx::broadcast_to(in[0], shape, kCpu); },
      [&](const ir::Scatter& op) { return scatter(op.combine, in); },
      [&](const ir::Reduce& op) { return reduce(op, in[0]); },
      [&](const ir::Scan& op) { return scan(op.kind, in[0]); },
      [&](const auto&) -> mx::array {
        throw UnsupportedError(ir::text("the mlx device has no float64 ", ir::to_string(node.op)));
      }};
  return std::visit(cases, node.op);
}

}  // namespace envoi::mlx_device
