#include "fusion/origins.h"

#include <set>

namespace envoi::fusion {
namespace {

using ir::ValueId;

/// `root`, and what a kernel computes to get its `operands`, up to the anchor.
std::set<ValueId> nodes_in_kernel(const ir::Graph& graph, const std::vector<bool>& stored,
                                  const Group& group, ValueId root, std::vector<ValueId> operands) {
  std::set<ValueId> nodes = {root};
  while (!operands.empty()) {
    const ValueId id = operands.back();
    operands.pop_back();
    if (!stored[id] && id != group.anchor && nodes.insert(id).second) {
      operands.insert(operands.end(), graph[id].inputs.begin(), graph[id].inputs.end());
    }
  }
  return nodes;
}

std::vector<ValueId> operands_of_body(const ir::Node& owner, const Group& group) {
  if (!group.part) {
    return owner.inputs;
  }
  if (owner.is<ir::Scatter>() && group.part == 1) {
    return {owner.inputs.begin() + 1, owner.inputs.end()};
  }
  return {owner.inputs[*group.part]};
}

void append_computed(ir::Origins& origins, const ir::Graph& graph, const std::set<ValueId>& nodes) {
  for (const ValueId id : nodes) {
    if (graph[id].computes()) {
      ir::append_origins(origins, graph[id].origins);
    }
  }
}

}  // namespace

GroupOrigins find_origins(const ir::Graph& graph, const std::vector<bool>& stored,
                          const Group& group) {
  GroupOrigins origins;
  if (group.anchor) {
    const ir::Node& anchor = graph[*group.anchor];
    origins.anchor = anchor.origins;
    if (has_prologue(anchor)) {
      append_computed(origins.anchor, graph,
                      nodes_in_kernel(graph, stored, group, *group.anchor, {anchor.inputs[0]}));
    }
  }
  if (group.owner == group.anchor) {
    return origins;
  }
  const std::set<ValueId> body = nodes_in_kernel(graph, stored, group, group.owner,
                                                 operands_of_body(graph[group.owner], group));
  append_computed(origins.body, graph, body);
  if (origins.anchor.empty() && origins.body.empty()) {
    for (const ValueId id : body) {
      ir::append_origins(origins.body, graph[id].origins);
    }
  }
  return origins;
}

}  // namespace envoi::fusion
