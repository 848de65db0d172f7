#include "ir/rewrite.h"

#include <algorithm>
#include <map>
#include <utility>

namespace envoi::ir {

Graph rewrite(const Graph& source, const Rule& rule) {
  Graph graph;
  std::vector<ValueId> replacements;
  replacements.reserve(source.size());
  Values inputs;
  for (ValueId old = 0; old < source.size(); ++old) {
    const Node& node = source[old];
    inputs.clear();
    for (const ValueId input : node.inputs) {
      inputs.emplace_back(graph, replacements[input]);
    }
    const std::optional<Value> replacement = rule(graph, old, inputs);
    replacements.push_back(replacement ? replacement->id() : emit(graph, node.op, inputs).id());
  }
  for (const ValueId output : source.outputs()) {
    graph.add_output(replacements[output]);
  }
  return remove_dead_nodes(std::move(graph));
}

Graph remove_dead_nodes(Graph graph) {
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
  graph.keep_only(live);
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
