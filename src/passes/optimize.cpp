#include "passes/optimize.h"

namespace envoi::passes {

ir::Graph optimize(const ir::Graph& graph, const Evaluator& evaluate) {
  // Permutes sink first, since simplifying turns those that only move axes of size 1 into reshapes.
  ir::Graph result = simplify(sink_permutes(graph));
  result = fold_scales(hoist_slices(result), evaluate);
  result = simplify(merge_projections(split_phases(result)));
  return simplify(fold_constants(result, evaluate));
}

}  // namespace envoi::passes
