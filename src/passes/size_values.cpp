#include "passes/size_values.h"

#include "ir/literal.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Size;

/// Operands may be shared, so the walk must be short. Guards from tracing are far shallower.
constexpr int kMaxDepth = 6;

Size is_at_most(const Size& left, const Size& right) {
  return maximum(minimum(right - left + 1, 1), 0);
}

std::optional<Size> compute(ElementOp op, DType dtype, const ir::Shape& operands) {
  const Size& left = operands.front();
  const Size& right = operands.back();
  if (op == ElementOp::Equal || op == ElementOp::NotEqual) {
    const Size is_equal = minimum(is_at_most(left, right), is_at_most(right, left));
    return op == ElementOp::Equal ? is_equal : 1 - is_equal;
  }
  if (op == ElementOp::Less || op == ElementOp::LessEqual) {
    return is_at_most(op == ElementOp::Less ? left + 1 : left, right);
  }
  if (dtype == DType::Bool && (op == ElementOp::BitAnd || op == ElementOp::BitOr)) {
    return op == ElementOp::BitAnd ? minimum(left, right) : maximum(left, right);
  }
  return dtype == DType::Bool && op == ElementOp::Invert ? std::optional(1 - left) : std::nullopt;
}

std::optional<Size> as_size(const ir::Graph& graph, const ir::Node& node, int depth) {
  if (depth == kMaxDepth || (node.type.dtype != DType::Int64 && node.type.dtype != DType::Bool)) {
    return std::nullopt;
  }
  if (const auto* size = node.as<ir::SizeValue>()) {
    return size->size;
  }
  if (const auto* literal = node.as<ir::Literal>()) {
    return to_integer(*literal);
  }
  if (node.is<ir::Reshape, ir::Broadcast>()) {
    return as_size(graph, graph[node.inputs[0]], depth + 1);
  }
  const auto* elementwise = node.as<ir::Elementwise>();
  if (elementwise == nullptr) {
    return std::nullopt;
  }
  ir::Shape operands;
  for (const ir::ValueId input : node.inputs) {
    const std::optional<Size> operand = as_size(graph, graph[input], depth + 1);
    if (!operand) {
      return std::nullopt;
    }
    operands.push_back(*operand);
  }
  return compute(elementwise->op, node.type.dtype, operands);
}

}  // namespace

std::optional<Size> as_size(ir::Value value) {
  return as_size(value.graph(), value.node(), 0);
}

}  // namespace envoi::passes
