#include "ir/rewrite.h"
#include "passes/optimize.h"

namespace envoi::passes {

ir::Graph widen_scatters(const ir::Graph& graph) {
  const auto accumulates_halves = [&](const ir::Node& node) {
    const auto* op = node.as<ir::Scatter>();
    return op != nullptr && ir::is_half(node.type.dtype) &&
           (op->combine == ir::Combine::Add || op->combine == ir::Combine::Multiply) &&
           ir::product(graph[node.inputs[2]].type.shape) != 1;
  };
  return rewrite_matching(graph, accumulates_halves, [](const ir::Node& node, ir::Values inputs) {
    for (ir::Value& operand : std::span(inputs).first(2)) {
      operand = cast(operand, DType::Float32);
    }
    return cast(emit(node.op, inputs), node.type.dtype);
  });
}

}  // namespace envoi::passes
