#include <algorithm>
#include <map>

#include "ir/rewrite.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::ValueId;

/// Large enough to fill a GPU, and small enough that a few pieces in flight take under 100 MB.
constexpr std::int64_t kPieceElements = 1 << 21;
/// Bounds the size of the graph. Beyond it the pieces grow.
constexpr std::int64_t kMostPieces = 1024;
/// Splitting pays only if the value is this many times as large as any that it is computed from.
constexpr std::int64_t kLeastGrowth = 4;
constexpr int kDeepestFormula = 16;

/// For each value, the elements of the largest one that it is computed from, through elementwise
/// nodes and broadcasts.
std::vector<std::int64_t> count_sources(const ir::Graph& graph) {
  std::vector<std::int64_t> counts;
  std::vector<int> depths;
  for (const ir::Node& node : graph) {
    std::int64_t count = 0;
    int depth = 0;
    for (const ValueId input : node.inputs) {
      count = std::max(count, counts[input]);
      depth = std::max(depth, depths[input] + 1);
    }
    const bool is_formula = node.is<ir::Elementwise, ir::Cast>() && depth <= kDeepestFormula;
    if (node.is<ir::Broadcast>()) {
      count = graph[node.inputs[0]].type.count();
    }
    counts.push_back(is_formula || node.is<ir::Broadcast>() ? count : node.type.count());
    depths.push_back(is_formula ? depth : 0);
  }
  return counts;
}

/// Computes a slice of a formula from slices of what it broadcasts.
class Piece {
 public:
  explicit Piece(ir::Slice slice) : slice_(std::move(slice)) {}

  Value of(Value x) {
    if (const auto known = built_.find(x.id()); known != built_.end()) {
      return known->second;
    }
    return built_.emplace(x.id(), build(x)).first->second;
  }

 private:
  Value build(Value x) {
    if (x.node().is<ir::Broadcast>()) {
      ir::Shape shape = x.shape();
      shape[slice_.axis] = slice_.length;
      const Value source = x.input(0);
      return broadcast(source.shape()[slice_.axis] == 1 ? source : emit(slice_, {source}), shape);
    }
    if (!x.node().is<ir::Elementwise, ir::Cast>()) {
      return emit(slice_, {x});
    }
    ir::Values inputs;
    for (const ValueId input : x.node().inputs) {
      inputs.push_back(of({x.graph(), input}));
    }
    return emit(x.node().op, inputs);
  }

  ir::Slice slice_;
  std::map<ValueId, Value> built_;
};

Value reduce_in_pieces(const ir::Reduce& op, Value x, const ir::Dims& kept) {
  const std::int64_t axis = std::ranges::max_element(kept) - kept.begin();
  const std::int64_t length = kept[axis];
  const std::int64_t each = x.node().type.count() / length;
  const std::int64_t step = std::max(kPieceElements / each, (length - 1) / kMostPieces + 1);
  ir::Values pieces;
  for (std::int64_t start = 0; start < length; start += step) {
    pieces.push_back(emit(op, {Piece({axis, start, std::min(step, length - start), 1}).of(x)}));
  }
  return concat(pieces, axis);
}

}  // namespace

ir::Graph split_broadcast_reductions(const ir::Graph& graph) {
  const std::vector<std::int64_t> sources = count_sources(graph);
  const auto can_split = [&](const ir::Node& node) {
    if (!node.is<ir::Reduce>() || node.type.count() <= 1) {
      return false;
    }
    const ValueId operand = node.inputs[0];
    return graph[operand].type.count() > kLeastGrowth * std::max(sources[operand], kPieceElements);
  };
  return rewrite_matching(graph, can_split, [](const ir::Node& node, const ir::Values& inputs) {
    return reduce_in_pieces(*node.as<ir::Reduce>(), inputs[0], node.type.dims());
  });
}

}  // namespace envoi::passes
