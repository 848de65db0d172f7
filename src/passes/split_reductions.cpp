#include "ir/rewrite.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

constexpr std::int64_t kLongestShortRow = 64;

bool ends_in_short_rows(const ir::Graph& graph, const ir::Node& node) {
  const auto* op = node.as<ir::Reduce>();
  // A half type would be rounded in between.
  if (op == nullptr || op->axes.size() < 2 || ir::is_half(node.type.dtype)) {
    return false;
  }
  const ir::Shape& shape = graph[node.inputs[0]].type.shape;
  const std::int64_t last = op->axes.back();
  return op->kind != ir::Reduction::Product && last + 1 == std::ssize(shape) &&
         op->axes.end()[-2] + 1 < last && shape.back().is_literal() &&
         shape.back().value() <= kLongestShortRow;
}

}  // namespace

ir::Graph split_reductions(const ir::Graph& graph) {
  const auto can_split = [&](const ir::Node& node) { return ends_in_short_rows(graph, node); };
  return rewrite_matching(graph, can_split, [](const ir::Node& node, const ir::Values& inputs) {
    ir::Reduce outer = *node.as<ir::Reduce>();
    outer.axes.pop_back();
    return reduce(outer.kind, emit(outer, inputs), {inputs[0].rank() - 1});
  });
}

}  // namespace envoi::passes
