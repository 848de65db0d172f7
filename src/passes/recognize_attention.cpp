#include <algorithm>
#include <limits>
#include <unordered_set>

#include "ir/rewrite.h"
#include "passes/matching.h"
#include "passes/matrix_stacks.h"
#include "passes/recognize.h"

// A select that masks scores is left alone: it hides a NaN, and the kernels, which add their mask,
// do not.
namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Value;

/// How many scales and biases may lie between the product and the softmax.
constexpr int kMaxSteps = 8;

/// Skips reshapes, and casts between `dtype` and the wider type in which attention computes.
Value unwrapped(Value value, DType dtype) {
  for (int skipped = 0; skipped < kMaxSkipped && value.node().is<ir::Reshape, ir::Cast>();
       ++skipped) {
    const Value source = value.input(0);
    if (source.dtype() != dtype && source.dtype() != ir::compute_type(dtype)) {
      break;
    }
    value = source;
  }
  return value;
}

/// scale * product + the sum of the scaled biases.
struct Scores {
  Value product;
  double scale = 1;
  /// Each has the elements of the product, though maybe another shape.
  std::vector<Scaled> biases;
};

std::optional<Scores> match_scores(Value value, DType dtype, int steps = kMaxSteps) {
  value = unwrapped(value, dtype);
  if (value.node().is<ir::Matmul>()) {
    return Scores{value, 1, {}};
  }
  if (steps == 0) {
    return std::nullopt;
  }
  if (const auto scaled = split_scale(value); scaled && is_usable_scale(scaled->factor)) {
    std::optional<Scores> scores = match_scores(scaled->value, dtype, steps - 1);
    if (scores) {
      scores->scale *= scaled->factor;
      for (Scaled& bias : scores->biases) {
        bias.factor *= scaled->factor;
      }
    }
    return scores;
  }
  for (const auto& [inner, bias] : operand_orders(value, ElementOp::Add)) {
    if (std::optional<Scores> scores = match_scores(inner, dtype, steps - 1)) {
      scores->biases.push_back({bias, 1});
      return scores;
    }
  }
  return std::nullopt;
}

Value sum_of(std::span<const Scaled> biases) {
  Value sum = apply_scale(biases.front());
  for (const Scaled& bias : biases.subspan(1)) {
    // The later term's shape is kept, so that its broadcast stays one.
    sum = reshape_once(sum, bias.value.shape()) + apply_scale(bias);
  }
  return sum;
}

/// The operand of `operand == -inf`.
std::optional<Value> compared_with_lowest(Value value) {
  for (const auto& [x, limit] : operand_orders(value, ElementOp::Equal)) {
    if (number_in(limit) == -std::numeric_limits<double>::infinity()) {
      return x;
    }
  }
  return std::nullopt;
}

/// The scores, if `condition` is all(scores == -inf) or ~any(~(scores == -inf)) for each row.
std::optional<Value> tested_for_masked_rows(Value condition) {
  const std::optional<Value> column = repeated_along_rows(condition);
  if (!column) {
    return std::nullopt;
  }
  if (!column->node().is(ElementOp::Invert)) {
    const std::optional<Value> masked = reduced_rows(*column, ir::Reduction::Minimum);
    return masked ? compared_with_lowest(*masked) : std::nullopt;
  }
  const std::optional<Value> visible = reduced_rows(column->input(0), ir::Reduction::Maximum);
  if (!visible || !visible->node().is(ElementOp::Invert)) {
    return std::nullopt;
  }
  return compared_with_lowest(visible->input(0));
}

/// The softmax, if `value` is one with zeros for fully masked rows, as PyTorch decomposes its own
/// attention.
std::optional<Value> before_zeroing(Value value) {
  if (!value.node().is(ElementOp::Select) || number_in(value.input(1)) != 0) {
    return std::nullopt;
  }
  const Value softmax = value.input(2);
  const std::optional<Value> scores = tested_for_masked_rows(value.input(0));
  const bool matches =
      softmax.node().is<ir::Softmax>() && scores && is_same(*scores, softmax.input(0));
  return matches ? std::optional(softmax) : std::nullopt;
}

/// The lowering rounds a half type by widening and narrowing it. A kernel reads it from memory.
Value before_rounding(Value value) {
  if (!value.node().is<ir::Cast>() || !value.input(0).node().is<ir::Cast>()) {
    return value;
  }
  const Value wide = value.input(0);
  const bool is_round_trip =
      wide.dtype() == ir::compute_type(value.dtype()) && wide.input(0).dtype() == value.dtype();
  return is_round_trip ? wide.input(0) : value;
}

/// An operand of the product, less a factor that moves into `scale`.
Value without_scale(Value operand, double& scale) {
  operand = before_restacking(operand);
  const std::optional<Scaled> scaled = split_scale(operand);
  if (!scaled || !is_usable_scale(scale * scaled->factor)) {
    return operand;
  }
  scale *= scaled->factor;
  return before_rounding(scaled->value);
}

Value in_four_axes(Value x, const ir::Size& batch, const ir::Size& heads) {
  return reshape_once(x, stack_shape({batch, heads}, x));
}

Value swap_heads_and_rows(Value x) {
  return permute_once(x, {0, 2, 1, 3});
}

/// Takes the repetition out of transposed keys and values, and gives the number of their heads.
ir::Size group_heads(Value& keys, Value& values, const ir::Size& heads) {
  const std::optional<Repetition> of_keys = find_repetition(keys);
  const std::optional<Repetition> of_values = find_repetition(values);
  if (!of_keys || !of_values || of_keys->copies != of_values->copies) {
    return heads;
  }
  ir::Size groups = floor_divide(heads, of_keys->copies);
  if (groups * of_keys->copies != heads) {
    return heads;
  }
  keys = of_keys->distinct;
  values = of_values->distinct;
  return groups;
}

Value attend(const Scores& scores, Value values, bool zero_masked_rows) {
  ir::Attention op{.scale = scores.scale, .zero_masked_rows = zero_masked_rows};
  const Value queries = without_scale(scores.product.input(0), op.scale);
  Value keys = without_scale(scores.product.input(1), op.scale);

  // A decomposed matmul has one leading axis. The queries still tell the batch from the heads.
  ir::Shape leading = leading_sizes(scores.product);
  if (queries.rank() > scores.product.rank()) {
    leading = leading_sizes(queries);
  }
  ir::Size heads = 1;
  if (!leading.empty()) {
    heads = leading.back();
    leading.pop_back();
  }
  const ir::Size batch = product(leading);
  const ir::Size groups = group_heads(keys, values, heads);

  ir::Values operands = {in_four_axes(queries, batch, heads),
                         in_four_axes(transpose_matrices(keys), batch, groups),
                         in_four_axes(values, batch, groups)};
  std::ranges::transform(operands, operands.begin(), swap_heads_and_rows);
  if (!scores.biases.empty()) {
    const ir::Shape shape = stack_shape({batch, heads}, scores.product);
    operands.push_back(reshape_once(sum_of(scores.biases), shape));
  }
  return swap_heads_and_rows(emit(op, operands));
}

/// Whether the rows that the softmax sees are those of both matmuls, and one kernel can read all.
bool fits_attention(const Scores& scores, Value softmax, Value result) {
  const Value product = scores.product;
  const Value weights = result.input(0);
  const auto has_dtype = [&](const Scaled& bias) { return bias.value.dtype() == result.dtype(); };
  const auto is_empty = [](const ir::Size& size) { return size == 0; };
  return stack_shape({}, weights) == stack_shape({}, product) &&
         softmax.shape().back() == product.shape().back() &&
         product.input(1).rank() == product.rank() && result.input(1).rank() == result.rank() &&
         product.dtype() == result.dtype() && std::ranges::all_of(scores.biases, has_dtype) &&
         is_usable_scale(scores.scale) && std::ranges::none_of(product.shape(), is_empty);
}

/// `kept` are the values that something other than a matmul needs. If the weights are among them,
/// the scores are computed anyway, and a fused kernel would compute them again.
std::optional<Value> match_attention(Value result, const std::unordered_set<ir::ValueId>& kept) {
  if (!result.node().is<ir::Matmul>() || !ir::is_float(result.dtype())) {
    return std::nullopt;
  }
  const Value weights = unwrapped(result.input(0), result.dtype());
  const std::optional<Value> unzeroed = before_zeroing(weights);
  const Value softmax = unzeroed.value_or(weights);
  if (!softmax.node().is<ir::Softmax>() || kept.contains(weights.id())) {
    return std::nullopt;
  }
  const std::optional<Scores> scores = match_scores(softmax.input(0), result.dtype());
  if (!scores || !fits_attention(*scores, softmax, result)) {
    return std::nullopt;
  }
  return reshape(attend(*scores, result.input(1), unzeroed.has_value()), result.shape());
}

/// The values that reach an output other than through reshapes and casts and then a matmul.
std::vector<bool> find_kept(const ir::Graph& graph) {
  std::vector<bool> kept(graph.size());
  for (const ir::ValueId output : graph.outputs()) {
    kept[output] = true;
  }
  for (ir::ValueId id = graph.size(); id-- > 0;) {
    const ir::Node& node = graph[id];
    const bool keeps = node.is<ir::Reshape, ir::Cast>() ? kept[id] : !node.is<ir::Matmul>();
    for (const ir::ValueId input : node.inputs) {
      kept[input] = kept[input] || keeps;
    }
  }
  return kept;
}

}  // namespace

ir::Graph recognize_attention(const ir::Graph& graph) {
  if (std::ranges::none_of(graph, [](const ir::Node& node) { return node.is<ir::Softmax>(); })) {
    return graph;
  }
  const ir::Graph live = remove_dead_nodes(graph);
  const std::vector<bool> was_kept = find_kept(live);
  std::unordered_set<ir::ValueId> kept;
  return rewrite(live, [&](ir::Graph& result, ir::ValueId old, const ir::Values& inputs) {
    const Value value = emit(result, live[old].op, inputs);
    if (was_kept[old]) {
      kept.insert(value.id());
    }
    return match_attention(value, kept).value_or(value);
  });
}

}  // namespace envoi::passes
