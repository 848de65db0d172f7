#include <algorithm>
#include <optional>

#include "ir/rewrite.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::ValueId;

/// What the users of a value need of it: one slice, or else all.
using Demand = std::optional<ir::Slice>;

bool same(const Demand& left, const Demand& right) {
  return left && right && left->axis == right->axis && left->start == right->start &&
         left->length == right->length && left->step == right->step;
}

/// The slice of operand `position` that gives `slice` of the node.
Demand operand_demand(const ir::Graph& graph, const ir::Node& node, const ir::Slice& slice,
                      std::size_t position) {
  const ir::Type& operand = graph[node.inputs[position]].type;
  if (node.is<ir::Matmul>() && position == 1) {
    const bool is_batch = slice.axis + 2 < std::ssize(operand.shape);
    return is_batch ? Demand(slice) : std::nullopt;
  }
  if (node.is<ir::Attention>() && position > 0) {
    return position == 3 ? Demand({2, slice.start, slice.length, slice.step}) : std::nullopt;
  }
  if (node.is<ir::CachedAttention>()) {
    return position == 0 || position == 3 ? Demand(slice) : std::nullopt;
  }
  const bool is_parameter =
      node.is<ir::LayerNorm, ir::RmsNorm, ir::QuantizedMatmul>() && position > 0;
  const bool is_repeated = node.is<ir::Broadcast>() && operand.shape[slice.axis] == 1;
  return is_parameter || is_repeated ? std::nullopt : Demand(slice);
}

/// Whether a slice of the node can be computed from slices of its operands.
bool passes_through(const ir::Graph& graph, const ir::Node& node, const ir::Slice& slice) {
  // A bias stays beside its product, so that a half type is not rounded between them.
  if (node.is(ir::ElementOp::Add) && graph[node.inputs[0]].traits().is_product) {
    return passes_through(graph, graph[node.inputs[0]], slice);
  }
  if (node.is<ir::Elementwise, ir::Cast, ir::Bitcast>()) {
    return true;
  }
  if (node.is<ir::Matmul, ir::QuantizedMatmul, ir::Softmax, ir::LayerNorm, ir::RmsNorm>()) {
    return slice.axis + 1 < std::ssize(node.type.shape);
  }
  if (const auto* attention = node.as<ir::Attention>()) {
    return slice.axis == 1 && !attention->causal;
  }
  if (node.is<ir::CachedAttention>()) {
    return slice.axis == 1;
  }
  if (!node.is<ir::Reshape, ir::Broadcast>()) {
    return false;
  }
  const ir::Shape& before = graph[node.inputs[0]].type.shape;
  const ir::Shape& after = node.type.shape;
  if (node.is<ir::Broadcast>()) {
    return before[slice.axis] == 1 || before[slice.axis] == after[slice.axis];
  }
  return slice.axis < std::ssize(before) &&
         std::equal(after.begin(), after.begin() + slice.axis + 1, before.begin());
}

/// A size that only a later node reads must not be used before it.
bool is_known_throughout(const ir::Graph& graph) {
  return std::none_of(graph.begin(), graph.end(),
                      [](const ir::Node& node) { return node.is<ir::ReadSize, ir::Result>(); });
}

/// For each value, the slice that is to be computed in its place.
std::vector<Demand> choose_slices(const ir::Graph& graph) {
  std::vector<Demand> demands(graph.size());
  std::vector<bool> seen(graph.size());
  const auto ask = [&](ValueId id, const Demand& demand) {
    demands[id] = !seen[id] || same(demands[id], demand) ? demand : std::nullopt;
    seen[id] = true;
  };
  for (const ValueId output : graph.outputs()) {
    ask(output, std::nullopt);
  }
  for (ValueId id = graph.size(); id-- > 0;) {
    const ir::Node& node = graph[id];
    Demand& demand = demands[id];
    if (demand && !passes_through(graph, node, *demand)) {
      demand.reset();
    }
    const auto* slice = node.as<ir::Slice>();
    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      // A slice that keeps everything, such as a flip, saves nothing.
      const ir::Shape& shape = graph[node.inputs[position]].type.shape;
      if (slice != nullptr && slice->length != shape[slice->axis]) {
        ask(node.inputs[position], *slice);
      } else {
        ask(node.inputs[position],
            demand ? operand_demand(graph, node, *demand, position) : std::nullopt);
      }
    }
  }
  return demands;
}

}  // namespace

ir::Graph hoist_slices(const ir::Graph& graph) {
  if (!is_known_throughout(graph)) {
    return graph;
  }
  const std::vector<Demand> demands = choose_slices(graph);
  return rewrite(
      graph, [&](ir::Graph& /*result*/, ValueId old, ir::Values inputs) -> std::optional<Value> {
        const ir::Node& node = graph[old];
        if (node.is<ir::Slice>() && demands[node.inputs[0]]) {
          return inputs[0];
        }
        const Demand& demand = demands[old];
        if (!demand) {
          return std::nullopt;
        }
        for (std::size_t position = 0; position < inputs.size(); ++position) {
          const Demand part = operand_demand(graph, node, *demand, position);
          if (part && !demands[node.inputs[position]]) {
            inputs[position] = emit(*part, {inputs[position]});
          }
        }
        ir::Shape shape = node.type.shape;
        shape[demand->axis] = demand->length;
        if (node.is<ir::Reshape>()) {
          return emit(ir::Reshape{shape}, inputs);
        }
        return emit(node.is<ir::Broadcast>() ? ir::Broadcast{shape} : node.op, inputs);
      });
}

}  // namespace envoi::passes
