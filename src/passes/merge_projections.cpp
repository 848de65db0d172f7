#include <map>
#include <set>

#include "ir/literal.h"
#include "ir/rewrite.h"
#include "passes/constness.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::ValueId;

/// A matmul by a constant matrix, with the bias that is added to it.
struct Projection {
  ValueId matmul;
  /// The matmul, or the sum with its bias.
  ValueId result;
  std::optional<ValueId> bias;
};

using Group = std::vector<Projection>;

/// The projections of each value, in the graph's order.
std::map<ValueId, Group> find_projections(const ir::Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  Constness constness(graph);
  std::map<ValueId, Projection> by_matmul;
  for (ValueId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (node.is<ir::Matmul>() && ir::is_float(node.type.dtype) && !constness.holds(id) &&
        constness.holds(node.inputs[1]) && graph[node.inputs[1]].type.rank() == 2) {
      by_matmul.emplace(id, Projection{id, id, std::nullopt});
    } else if (node.is(ir::ElementOp::Add) && by_matmul.contains(node.inputs[0]) &&
               uses[node.inputs[0]] == 1) {
      if (const std::optional<ValueId> bias = constness.channel_vector(node.inputs[1])) {
        by_matmul.at(node.inputs[0]) = {node.inputs[0], id, bias};
      }
    }
  }
  std::map<ValueId, Group> groups;
  for (const auto& [matmul, projection] : by_matmul) {
    groups[graph[matmul].inputs[0]].push_back(projection);
  }
  return groups;
}

/// One matmul for the whole group, and each projection's slice of it.
ir::Values merge(const ir::Graph& source, const Group& group, Value x) {
  ir::Graph& graph = x.graph();
  ir::Values weights;
  ir::Values biases;
  bool has_bias = false;
  for (const Projection& projection : group) {
    // Linear layers store [N, K], so joining them in that form is a plain copy.
    const Value weight = copy_constant(source, source[projection.matmul].inputs[1], graph);
    weights.push_back(permute(weight, {1, 0}));
    const ir::Shape width = {weight.shape().back()};
    biases.push_back(projection.bias
                         ? reshape(copy_constant(source, *projection.bias, graph), width)
                         : full(graph, ir::make_literal(x.dtype(), -0.0), width));
    has_bias = has_bias || projection.bias.has_value();
  }
  Value merged = emit(ir::Matmul{}, {x, permute(emit(ir::Concat{0}, weights), {1, 0})});
  if (has_bias) {
    merged = merged + broadcast(emit(ir::Concat{0}, biases), merged.shape());
  }
  ir::Values parts;
  ir::Size start = 0;
  for (const Value weight : weights) {
    parts.push_back(slice(merged, merged.rank() - 1, start, weight.shape()[0]));
    start = start + weight.shape()[0];
  }
  return parts;
}

}  // namespace

ir::Graph merge_projections(const ir::Graph& graph) {
  std::map<ValueId, Group> by_first_matmul;
  for (const auto& [operand, group] : find_projections(graph)) {
    if (group.size() > 1) {
      by_first_matmul.emplace(group.front().matmul, group);
    }
  }
  std::map<ValueId, Value> replacements;
  return rewrite(graph, [&](ir::Graph& /*result*/, ValueId old, const ir::Values& inputs) {
    if (const auto group = by_first_matmul.find(old); group != by_first_matmul.end()) {
      const ir::Values parts = merge(graph, group->second, inputs[0]);
      for (std::size_t member = 0; member < parts.size(); ++member) {
        replacements.emplace(group->second[member].result, parts[member]);
      }
    }
    const auto replacement = replacements.find(old);
    return replacement == replacements.end() ? std::nullopt : std::optional(replacement->second);
  });
}

}  // namespace envoi::passes
