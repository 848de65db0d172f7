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
  const ir::Shape& shape = graph_[id].type.shape;
  const ir::ValueId source = graph_[id].is<ir::Broadcast>() ? graph_[id].inputs[0] : id;
  const ir::Type& type = graph_[source].type;
  if (!holds(source) || shape.empty() || type.shape.back() != shape.back() ||
      shape.back() != type.count()) {
    return std::nullopt;
  }
  return source;
}

}  // namespace envoi::passes
