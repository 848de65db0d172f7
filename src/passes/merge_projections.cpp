#include <algorithm>
#include <map>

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

/// What projections must have in common.
struct GroupKey {
  ValueId projected;
  ir::NumberFormat format;
  /// For quantized weights, the dtype and row length of each part.
  std::vector<std::pair<DType, std::int64_t>> parts;

  bool operator<(const GroupKey& other) const {
    return std::tie(projected, format, parts) <
           std::tie(other.projected, other.format, other.parts);
  }
};

bool is_projection(const ir::Graph& graph, ValueId id, Constness& constness) {
  const ir::Node& node = graph[id];
  const auto is_constant = [&](ValueId input) { return constness.holds(input); };
  return node.is<ir::Matmul, ir::QuantizedMatmul>() && ir::is_float(node.type.dtype) &&
         !is_constant(id) && graph[node.inputs[1]].type.rank() == 2 &&
         std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_constant);
}

GroupKey key_of(const ir::Graph& graph, const ir::Node& node) {
  GroupKey key{node.inputs[0], format_of(node.op), {}};
  if (node.is<ir::QuantizedMatmul>()) {
    for (const ValueId part : std::span(node.inputs).subspan(1)) {
      key.parts.emplace_back(graph[part].type.dtype, graph[part].type.shape.back().value());
    }
  }
  return key;
}

/// The projections that can be merged, in the graph's order.
std::map<GroupKey, Group> find_projections(const ir::Graph& graph) {
  const std::vector<int> uses = count_uses(graph);
  Constness constness(graph);
  std::map<ValueId, Projection> by_matmul;
  for (ValueId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (is_projection(graph, id, constness)) {
      by_matmul.emplace(id, Projection{id, id, std::nullopt});
    } else if (node.is(ir::ElementOp::Add) && by_matmul.contains(node.inputs[0]) &&
               uses[node.inputs[0]] == 1) {
      if (const std::optional<ValueId> bias = constness.channel_vector(node.inputs[1])) {
        by_matmul.at(node.inputs[0]) = {node.inputs[0], id, bias};
      }
    }
  }
  std::map<GroupKey, Group> groups;
  for (const auto& [matmul, projection] : by_matmul) {
    groups[key_of(graph, graph[matmul])].push_back(projection);
  }
  return groups;
}

/// Operand `position` of all the group's matmuls, as one.
Value join_weights(const ir::Graph& source, const Group& group, std::size_t position,
                   ir::Graph& graph) {
  // Linear layers store [N, K], so joining them in that form is a plain copy.
  const ir::Dims axes = source[group[0].matmul].is<ir::Matmul>() ? ir::Dims{1, 0} : ir::Dims{0, 1};
  ir::Values weights;
  for (const Projection& projection : group) {
    const ValueId weight = source[projection.matmul].inputs[position];
    weights.push_back(permute(copy_constant(source, weight, graph), axes));
  }
  return permute(emit(ir::Concat{0}, weights), axes);
}

/// One matmul for the whole group, and each projection's slice of it.
ir::Values merge(const ir::Graph& source, const Group& group, Value x) {
  ir::Graph& graph = x.graph();
  const ir::Node& first = source[group[0].matmul];
  ir::Values operands = {x};
  while (operands.size() < first.inputs.size()) {
    operands.push_back(join_weights(source, group, operands.size(), graph));
  }
  ir::Values biases;
  bool has_bias = false;
  for (const Projection& projection : group) {
    const ir::Shape width = {source[projection.matmul].type.shape.back()};
    biases.push_back(projection.bias
                         ? reshape(copy_constant(source, *projection.bias, graph), width)
                         : full(graph, ir::make_literal(x.dtype(), -0.0), width));
    has_bias = has_bias || projection.bias.has_value();
  }
  Value merged = emit(first.op, operands);
  if (has_bias) {
    merged = merged + broadcast(emit(ir::Concat{0}, biases), merged.shape());
  }
  ir::Values parts;
  ir::Size start = 0;
  for (const Value bias : biases) {
    parts.push_back(slice(merged, merged.rank() - 1, start, bias.shape()[0]));
    start = start + bias.shape()[0];
  }
  return parts;
}

}  // namespace

ir::Graph merge_projections(const ir::Graph& graph) {
  std::map<ValueId, Group> by_first_matmul;
  for (const auto& [key, group] : find_projections(graph)) {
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
