#include "ir/graph.h"

#include <algorithm>
#include <utility>

#include "ir/infer.h"

namespace envoi::ir {

void append_origins(Origins& origins, const Origins& more) {
  for (const std::uint32_t origin : more) {
    if (std::ranges::find(origins, origin) == origins.end()) {
      origins.push_back(origin);
    }
  }
}

ValueId Graph::add(Op op, std::vector<ValueId> inputs, Origins origins) {
  for (const ValueId input : inputs) {
    require(input < size(), op_name(op), ": operand %", input, " is not an earlier node");
  }
  Node node{std::move(op), std::move(inputs), {}, std::move(origins)};
  node.type = infer_type(*this, node);
  if (node.is<Input>()) {
    require(input_count_ == size(), "every input must come before any other node");
    ++input_count_;
  }
  nodes_.push_back(std::move(node));
  return size() - 1;
}

void Graph::add_origins(ValueId value, const Origins& origins) {
  require(value < size(), "%", value, " is not a node");
  append_origins(nodes_[value].origins, origins);
}

void Graph::add_output(ValueId value) {
  require(value < size(), "output %", value, " is not a node");
  require(!nodes_[value].is<Branch, Loop>(), "a branch or loop is used only through its results");
  outputs_.push_back(value);
}

void Graph::keep_only(const std::vector<bool>& kept) {
  std::vector<ValueId> renumbered(size());
  ValueId next = 0;
  for (ValueId id = 0; id < size(); ++id) {
    if (!kept[id]) {
      continue;
    }
    for (ValueId& input : nodes_[id].inputs) {
      input = renumbered[input];
    }
    if (next != id) {
      nodes_[next] = std::move(nodes_[id]);
    }
    renumbered[id] = next++;
  }
  nodes_.resize(next);
  for (ValueId& output : outputs_) {
    output = renumbered[output];
  }
}

bool same_computation(const Node& left, const Node& right) {
  const auto same_fields = [&]<class Kind>(const Kind& op) {
    const Kind* other = right.as<Kind>();
    const auto compare = [&](const auto&... field) {
      return other != nullptr && ((op.*field.member == other->*field.member) && ...);
    };
    return std::apply(compare, Kind::fields());
  };
  return left.inputs == right.inputs && std::visit(same_fields, left.op);
}

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const Node& node : graph) {
    for (const ValueId input : node.inputs) {
      ++uses[input];
    }
  }
  for (const ValueId output : graph.outputs()) {
    ++uses[output];
  }
  return uses;
}

bool has_check(const Graph& graph) {
  return std::ranges::any_of(graph, [](const Node& node) { return node.is<Check>(); });
}

bool has_origins(const Graph& graph) {
  return std::ranges::any_of(graph, [](const Node& node) { return !node.origins.empty(); });
}

std::span<const ValueId> weights_of(const Node& product) {
  const std::size_t others = product.is<GatherMatmul>() ? 2 : 1;
  return std::span(product.inputs).subspan(1, product.inputs.size() - others);
}

std::int64_t group_size(const Graph& graph, const Node& node) {
  const Node& input = graph[node.inputs[0]];
  const Node& scales = graph[node.inputs[2]];
  return input.type.shape.back().value() / scales.type.shape.back().value();
}

bool has_constant_weights(const Graph& graph, const Node& node) {
  const auto is_constant = [&](ValueId input) { return graph[input].is<Constant>(); };
  return std::ranges::all_of(weights_of(node), is_constant);
}

}  // namespace envoi::ir
