#include "devices/mlx/rounding.h"

namespace envoi::mlx_device {
namespace {

bool only_moves_elements(const ir::Node& node) {
  return node.is<ir::Reshape, ir::Permute, ir::Slice, ir::Concat>();
}

/// Whether every use of each value is as the first operand of a sum, maybe through views.
std::vector<bool> find_summands(const ir::Graph& graph) {
  std::vector<bool> is_summand(graph.size(), true);
  for (const ir::ValueId output : graph.outputs()) {
    is_summand[output] = false;
  }
  for (ir::ValueId id = graph.size(); id-- > 0;) {
    const ir::Node& node = graph[id];
    const bool leads_to_sum = only_moves_elements(node) && is_summand[id];
    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      if (!leads_to_sum && !(node.is_sum() && position == 0)) {
        is_summand[node.inputs[position]] = false;
      }
    }
  }
  return is_summand;
}

}  // namespace

std::vector<Rounding> choose_roundings(const ir::Graph& graph) {
  const std::vector<bool> is_summand = find_summands(graph);
  const std::vector<int> uses = ir::count_uses(graph);
  std::vector<Rounding> roundings(graph.size(), Rounding::AtOnce);
  for (ir::ValueId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (!ir::is_half(node.type.dtype)) {
      continue;
    }
    if (is_summand[id] && (node.traits().is_product || only_moves_elements(node))) {
      roundings[id] = Rounding::Later;
    }
    if (node.is(ir::ElementOp::Add) && graph[node.inputs[0]].is<ir::Matmul>() &&
        uses[node.inputs[0]] == 1) {
      roundings[node.inputs[0]] = Rounding::InSum;
    }
  }
  return roundings;
}

}  // namespace envoi::mlx_device
