#include "passes/capture_constants.h"

#include <algorithm>
#include <memory>
#include <span>

#include "ir/rewrite.h"
#include "passes/constness.h"

namespace envoi::passes {
namespace {

using ir::ValueId;

/// Views of one weight. Anything more would be computed again in each graph that captures it.
bool is_stored(const ir::Graph& graph, ValueId id) {
  while (graph[id].is<ir::Reshape, ir::Permute>()) {
    id = graph[id].inputs[0];
  }
  return graph[id].is<ir::Constant>();
}

/// `inner` without the inputs that are `captured`, for which it has copies of the outer operands.
ir::GraphPtr capture(const ir::Graph& inner, const ir::Graph& outer,
                     std::span<const ValueId> operands, const std::vector<bool>& captured) {
  const auto result = std::make_shared<ir::Graph>();
  std::vector<ValueId> copies(inner.size());
  for (ValueId id = 0; id < inner.input_count(); ++id) {
    copies[id] = captured[id] ? 0 : result->add(inner[id].op);
  }
  for (ValueId id = 0; id < inner.size(); ++id) {
    if (id >= inner.input_count()) {
      std::vector<ValueId> inputs = inner[id].inputs;
      std::ranges::transform(inputs, inputs.begin(), [&](ValueId input) { return copies[input]; });
      copies[id] = result->add(inner[id].op, std::move(inputs), inner[id].origins);
    } else if (captured[id]) {
      copies[id] = copy_constant(outer, operands[id], *result).id();
    }
  }
  for (const ValueId output : inner.outputs()) {
    result->add_output(copies[output]);
  }
  return result;
}

}  // namespace

ir::Graph capture_constants(const ir::Graph& graph) {
  const auto has_graphs = [](const ir::Node& node) { return node.is<ir::Branch, ir::Loop>(); };
  if (std::none_of(graph.begin(), graph.end(), has_graphs)) {
    return graph;
  }
  Constness constness(graph);
  return rewrite(
      graph,
      [&](ir::Graph& result, ValueId old, const ir::Values& inputs) -> std::optional<ir::Value> {
        const ir::Node& node = graph[old];
        if (!has_graphs(node)) {
          return std::nullopt;
        }
        const auto* loop = node.as<ir::Loop>();
        const std::size_t first = loop != nullptr ? 0 : 1;
        const std::size_t carried = loop != nullptr ? loop->body->outputs().size() : 0;
        const auto operands = std::span(node.inputs).subspan(first);
        const ir::Graph& declaring =
            loop != nullptr ? *loop->body : *node.as<ir::Branch>()->if_true;
        std::vector<bool> captured;
        ir::Values kept(inputs.begin(), inputs.end() - std::ssize(operands));
        for (std::size_t position = 0; position < operands.size(); ++position) {
          const ValueId operand = operands[position];
          captured.push_back(position >= carried && constness.holds(operand) &&
                             is_stored(graph, operand) &&
                             is_literal(declaring[position].type.shape));
          if (!captured.back()) {
            kept.push_back(inputs[first + position]);
          }
        }
        const auto inside = [&](const ir::GraphPtr& inner) {
          return capture(*inner, graph, operands, captured);
        };
        if (loop != nullptr) {
          return emit(result, ir::Loop{inside(loop->condition), inside(loop->body)}, kept);
        }
        const auto* branch = node.as<ir::Branch>();
        return emit(result, ir::Branch{inside(branch->if_true), inside(branch->if_false)}, kept);
      });
}

}  // namespace envoi::passes
