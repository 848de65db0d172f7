#include "passes/constness.h"

#include <algorithm>

namespace envoi::passes {

bool Constness::holds(ir::ValueId id) {
  while (known_.size() <= id) {
    const ir::Node& node = graph_[known_.size()];
    bool constant =
        !node.is<ir::Input, ir::ReadSize, ir::Branch, ir::Loop>() &&
        std::ranges::all_of(node.inputs, [&](ir::ValueId input) { return known_[input]; });
    if (constant) {
      std::vector<ir::SymbolId> symbols;
      collect_symbols(node.op, symbols);
      constant = symbols.empty();
    }
    known_.push_back(constant);
  }
  return known_[id];
}

std::optional<ir::ValueId> Constness::channel_vector(ir::ValueId id) {
  const std::optional<ir::ValueId> source = repeated_vector(graph_, id);
  return source && holds(*source) ? source : std::nullopt;
}

std::optional<ir::ValueId> repeated_vector(const ir::Graph& graph, ir::ValueId id) {
  const ir::Shape& shape = graph[id].type.shape;
  const ir::ValueId source = graph[id].is<ir::Broadcast>() ? graph[id].inputs[0] : id;
  const ir::Shape& own = graph[source].type.shape;
  if (shape.empty() || own.back() != shape.back() || ir::product(own) != shape.back()) {
    return std::nullopt;
  }
  return source;
}

}  // namespace envoi::passes
