#include "passes/optimize.h"

#include "passes/float8_products.h"
#include "passes/integer_products.h"
#include "passes/recognize.h"

namespace envoi::passes {

ir::Graph optimize(const ir::Graph& graph, const Evaluator& evaluate, Bytes bytes) {
  ir::Graph result = recognize_rope(recognize_rms_norm(graph));
  result = stack_grouped_queries(recognize_attention(recognize_softmax(result)));
  // Permutes sink first, since simplifying turns those that only move axes of size 1 into reshapes.
  result = drop_scales(simplify(sink_permutes(result)));
  result = split_phases(fold_scales(hoist_slices(result), evaluate));
  if (bytes != Bytes::Dequantized) {
    result = recognize_integer_products(result, bytes);
  }
  result = simplify(recognize_float8_products(merge_projections(result)));
  return simplify(fold_constants(result, evaluate));
}

}  // namespace envoi::passes
