#include "ir/rewrite.h"

#include <algorithm>
#include <map>
#include <utility>

namespace envoi::ir {
namespace {

std::vector<bool> find_live(const Graph& graph) {
  std::vector<bool> live(graph.size());
  for (const ValueId output : graph.outputs()) {
    live[output] = true;
  }
  for (ValueId id = graph.size(); id-- > 0;) {
    // A Result may bind a symbol, so it stays too.
    if (live[id] || graph[id].is<Input, ReadSize, Result>()) {
      live[id] = true;
      for (const ValueId input : graph[id].inputs) {
        live[input] = true;
      }
    }
  }
  return live;
}

ValueId beneath_views(const Graph& graph, ValueId id) {
  while (graph[id].traits().role == Role::View) {
    id = graph[id].inputs[0];
  }
  return id;
}

/// What became of a node of the old graph.
struct Replacement {
  ValueId value;
  /// The size of the new graph once the node's rule had run.
  ValueId end;
};

/// The origins of some nodes, in which those of an anchor come first.
struct Work {
  Origins origins;
  bool has_anchor = false;

  void add(Work other) {
    if (other.has_anchor && !has_anchor) {
      std::swap(*this, other);
    }
    append_origins(origins, other.origins);
  }
};

/// A node of which nothing is left was taken in by its users, as the parts of a pattern are by its
/// last, and they get its origins. A view hands on none: a Permute moves through a whole network.
void carry_origins(const Graph& source, const std::vector<Replacement>& replacements,
                   const std::vector<bool>& live, Graph& graph) {
  std::vector<Work> taken_in(source.size());
  ValueId added = 0;
  for (ValueId old = 0; old < source.size(); ++old) {
    const Node& node = source[old];
    Work work{node.computes() ? node.origins : Origins(), node.traits().is_anchor()};
    for (const ValueId input : node.inputs) {
      work.add(taken_in[input]);
    }
    bool is_done = false;
    for (; added < replacements[old].end; ++added) {
      const bool computes = graph[added].computes();
      graph.add_origins(added, computes && !work.origins.empty() ? work.origins : node.origins);
      is_done = is_done || (computes && live[added]);
    }
    const ValueId value = beneath_views(graph, replacements[old].value);
    if (is_done || !graph[value].computes()) {
      continue;
    }
    if (live[value]) {
      graph.add_origins(value, work.origins);
    } else {
      taken_in[old] = std::move(work);
    }
  }
}

}  // namespace

Graph rewrite(const Graph& source, const Rule& rule) {
  Graph graph;
  std::vector<Replacement> replacements;
  replacements.reserve(source.size());
  Values inputs;
  for (ValueId old = 0; old < source.size(); ++old) {
    const Node& node = source[old];
    inputs.clear();
    for (const ValueId input : node.inputs) {
      inputs.emplace_back(graph, replacements[input].value);
    }
    const std::optional<Value> replacement = rule(graph, old, inputs);
    const Value value = replacement ? *replacement : emit(graph, node.op, inputs);
    replacements.push_back({value.id(), graph.size()});
  }
  for (const ValueId output : source.outputs()) {
    graph.add_output(replacements[output].value);
  }
  const std::vector<bool> live = find_live(graph);
  if (has_origins(source)) {
    carry_origins(source, replacements, live, graph);
  }
  graph.keep_only(live);
  return graph;
}

Graph rewrite_matching(const Graph& source, const std::function<bool(const Node&)>& matches,
                       const Replace& replace) {
  if (std::ranges::none_of(source, matches)) {
    return source;
  }
  return rewrite(source, [&](Graph& /*graph*/, ValueId old, const Values& inputs) {
    return matches(source[old]) ? std::optional(replace(source[old], inputs)) : std::nullopt;
  });
}

Graph remove_dead_nodes(Graph graph) {
  graph.keep_only(find_live(graph));
  return graph;
}

Value copy_constant(const Graph& source, ValueId root, Graph& target) {
  std::map<ValueId, ValueId> copies = {{root, 0}};
  std::vector<ValueId> pending = {root};
  while (!pending.empty()) {
    const Node& node = source[pending.back()];
    pending.pop_back();
    for (const ValueId input : node.inputs) {
      if (copies.emplace(input, 0).second) {
        pending.push_back(input);
      }
    }
  }
  for (auto& [original, copy] : copies) {
    std::vector<ValueId> inputs = source[original].inputs;
    for (ValueId& input : inputs) {
      input = copies.at(input);
    }
    copy = target.add(source[original].op, std::move(inputs));
  }
  return {target, copies.at(root)};
}

}  // namespace envoi::ir
