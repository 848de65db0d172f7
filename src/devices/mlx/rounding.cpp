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

std::vector<bool> find_unrounded(const ir::Graph& graph) {
  std::vector<bool> is_unrounded = find_summands(graph);
  for (ir::ValueId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    is_unrounded[id] = is_unrounded[id] && ir::is_half(node.type.dtype) &&
                       (node.traits().is_product || only_moves_elements(node));
  }
  return is_unrounded;
}

}  // namespace envoi::mlx_device
