#include <algorithm>
#include <array>

#include "devices/mlx/operators.h"

// Every call here names MLX's CPU, since its GPU has no float64.
namespace envoi::mlx_device {
namespace {

using ir::ElementOp;

constexpr mx::Device::DeviceType kCpu = mx::Device::cpu;

/// Only what MLX really computes in float64. Its exp, sin, cos and erf go through float32.
constexpr std::array kArithmetic = {
    ElementOp::Negate,   ElementOp::Abs,      ElementOp::Sqrt,      ElementOp::Log2,
    ElementOp::Floor,    ElementOp::Ceil,     ElementOp::Rint,      ElementOp::Add,
    ElementOp::Subtract, ElementOp::Multiply, ElementOp::Divide,    ElementOp::Pow,
    ElementOp::Fmod,     ElementOp::Minimum,  ElementOp::Maximum,   ElementOp::Equal,
    ElementOp::NotEqual, ElementOp::Less,     ElementOp::LessEqual, ElementOp::Select};

bool runs_in_float64(const ir::Node& node) {
  if (const auto* op = node.as<ir::Elementwise>()) {
    return std::ranges::find(kArithmetic, op->op) != kArithmetic.end();
  }
  if (node.is<ir::Cast>()) {
    return node.type.dtype != DType::UInt64;
  }
  return node.is<ir::Constant, ir::Bitcast, ir::Reshape, ir::Broadcast, ir::Permute>();
}

mx::array zero() {
  return mx::array(0.0, mx::float64);
}

mx::array convert(const mx::array& x, mx::Dtype dtype) {
  if (dtype == mx::float64) {
    return mx::astype(x, dtype, kCpu);
  }
  if (dtype == mx::bool_) {
    return mx::not_equal(x, zero(), kCpu);
  }
  const mx::Dtype step = mx::issubdtype(dtype, mx::floating) ? mx::float32 : mx::int64;
  return mx::astype(mx::astype(x, step, kCpu), dtype, kCpu);
}

/// MLX's remainder takes the sign of the divisor, and is exact only where the signs agree.
mx::array truncated_remainder(const mx::array& a, const mx::array& b) {
  const mx::array magnitude = mx::remainder(mx::abs(a, kCpu), mx::abs(b, kCpu), kCpu);
  const mx::array is_negative = mx::less(mx::view(a, mx::int64, kCpu), mx::array(0), kCpu);
  return mx::where(is_negative, mx::negative(magnitude, kCpu), magnitude, kCpu);
}

mx::array arithmetic(ElementOp op, const Arrays& in) {
  switch (op) {
    case ElementOp::Negate:
      return mx::negative(in[0], kCpu);
    case ElementOp::Abs:
      return mx::abs(in[0], kCpu);
    case ElementOp::Sqrt:
      return mx::sqrt(in[0], kCpu);
    case ElementOp::Log2:
      return mx::log2(in[0], kCpu);
    case ElementOp::Floor:
      return mx::floor(in[0], kCpu);
    case ElementOp::Ceil:
      return mx::ceil(in[0], kCpu);
    case ElementOp::Rint:
      return mx::round(in[0], kCpu);
    case ElementOp::Add:
      return mx::add(in[0], in[1], kCpu);
    case ElementOp::Subtract:
      return mx::subtract(in[0], in[1], kCpu);
    case ElementOp::Multiply:
      return mx::multiply(in[0], in[1], kCpu);
    case ElementOp::Divide:
      return mx::divide(in[0], in[1], kCpu);
    case ElementOp::Pow:
      return mx::power(in[0], in[1], kCpu);
    case ElementOp::Fmod:
      return truncated_remainder(in[0], in[1]);
    case ElementOp::Minimum:
      return mx::minimum(in[0], in[1], kCpu);
    case ElementOp::Maximum:
      return mx::maximum(in[0], in[1], kCpu);
    case ElementOp::Equal:
      return mx::equal(in[0], in[1], kCpu);
    case ElementOp::NotEqual:
      return mx::not_equal(in[0], in[1], kCpu);
    case ElementOp::Less:
      return mx::less(in[0], in[1], kCpu);
    case ElementOp::LessEqual:
      return mx::less_equal(in[0], in[1], kCpu);
    case ElementOp::Select:
      return mx::where(in[0], in[1], in[2], kCpu);
    default:
      refuse_float64();
  }
}

}  // namespace

bool touches_float64(const ir::Graph& graph, const ir::Node& node) {
  const auto is_float64 = [&](ir::ValueId id) { return graph[id].type.dtype == DType::Float64; };
  return node.type.dtype == DType::Float64 || std::ranges::any_of(node.inputs, is_float64);
}

void require_no_float64_tensors(const ir::Graph& graph) {
  const auto is_tensor = [&](ir::ValueId id) {
    return graph[id].type.dtype == DType::Float64 && graph[id].type.rank() > 0;
  };
  // A 0-d value may yet be folded, once the sizes are known.
  for (ir::ValueId id = 0; id < graph.size(); ++id) {
    const bool has_tensors = is_tensor(id) || std::ranges::any_of(graph[id].inputs, is_tensor);
    if (has_tensors && !runs_in_float64(graph[id])) {
      refuse_float64();
    }
  }
  if (std::ranges::any_of(graph.outputs(), is_tensor)) {
    refuse_float64();
  }
}

mx::array compute_in_float64(const ir::Node& node, const Arrays& operands) {
  if (!runs_in_float64(node)) {
    refuse_float64();
  }
  const mx::array& x = operands[0];
  if (const auto* op = node.as<ir::Elementwise>()) {
    return arithmetic(op->op, operands);
  }
  if (node.is<ir::Cast>()) {
    return convert(x, to_mlx(node.type.dtype));
  }
  if (node.is<ir::Bitcast>()) {
    return mx::view(x, to_mlx(node.type.dtype), kCpu);
  }
  if (const auto* op = node.as<ir::Permute>()) {
    return mx::transpose(x, to_ints(op->axes), kCpu);
  }
  const mx::Shape shape = to_mlx(node.type.shape);
  return node.is<ir::Reshape>() ? mx::reshape(x, shape, kCpu) : mx::broadcast_to(x, shape, kCpu);
}

}  // namespace envoi::mlx_device
