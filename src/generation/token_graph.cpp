#include "generation/token_graph.h"

#include <algorithm>
#include <map>

#include "generation/affine.h"
#include "passes/matching.h"
#include "passes/matrix_stacks.h"
#include "passes/specialize.h"

namespace envoi::generation {
namespace {

using ir::ElementOp;
using ir::Value;
using passes::beneath;

/// What a mask adds to hide a key is at most this, the lowest float16.
constexpr double kHiding = -65504;

void require_pageable(bool holds, const char* reason) {
  if (!holds) {
    throw NotPageable(reason);
  }
}

ir::Graph for_one_token(const StepMethod& step) {
  const ir::Graph& graph = step.method.graph;
  require_pageable(step.further_inputs() == 0 && step.method.symbols.size() == 1,
                   "it has inputs besides its tokens");
  for (const ir::Node& node : graph) {
    require_pageable(node.traits().role != ir::Role::Host, "it has a branch or a loop");
  }
  std::vector<passes::Layout> inputs;
  inputs.reserve(graph.input_count());
  for (ir::ValueId input = 0; input < graph.input_count(); ++input) {
    inputs.push_back({evaluate(graph[input].type.shape, {1})});
  }
  return passes::specialize(graph, {1}, inputs);
}

/// Whether the check passes for any token and position for which the sums of `given` are at least
/// 0.
bool always_passes(Value check, const StepMethod& step, std::optional<Branch> branch = std::nullopt,
                   const std::vector<Affine>& given = {}) {
  const auto conditions = conditions_of(check.input(1), branch);
  const auto holds = [&](const Affine& sum) {
    const auto least = [](std::int64_t factor, std::int64_t count) {
      return std::min<std::int64_t>(factor * (count - 1), 0);
    };
    const std::int64_t smallest = sum.constant + least(sum.token, step.vocabulary) +
                                  least(sum.position, step.cache_length) +
                                  least(sum.index, check.node().type.count());
    return smallest >= 0 || std::ranges::find(given, sum) != given.end();
  };
  return conditions && std::ranges::all_of(*conditions, holds);
}

/// As for `where(token < size, token, 0)`, by which a model reads a table with fewer rows.
bool passes_in_both_branches(Value check, const StepMethod& step) {
  const Value index = check.input(0);
  if (!index.node().is(ir::ElementOp::Select)) {
    return false;
  }
  const auto given = conditions_of(index.input(0));
  return given && always_passes(check, step, Branch{index.id(), 1}, *given) &&
         always_passes(check, step, Branch{index.id(), 2});
}

/// A step that waits for a check could not be queued ahead, and would fail for all its sequences.
void require_checks_hold(Value check, const StepMethod& step) {
  require_pageable(always_passes(check, step) || passes_in_both_branches(check, step),
                   "it checks a value that it computes");
}

/// The window of a mask [..., keys] by which a token sees the keys up to its position.
std::optional<std::int64_t> causal_window(Value mask) {
  const ir::Size keys = mask.shape().back();
  mask = beneath<ir::Broadcast, ir::Reshape>(mask);
  if (mask.node().type.elements() != keys || mask.shape().back() != keys) {
    return std::nullopt;
  }
  if (mask.node().is(ElementOp::Select) && passes::number_in(mask.input(1)) == 0 &&
      passes::number_in(mask.input(2)).value_or(0) <= kHiding) {
    mask = mask.input(0);
  }
  bool is_causal = false;
  std::int64_t window = 0;
  for (const Affine& sum : conditions_of(mask).value_or(std::vector<Affine>())) {
    if (sum == Affine{.position = 1, .index = -1}) {
      is_causal = true;
    } else if (sum == Affine{sum.constant, 0, -1, 1} && sum.constant >= 0 && window == 0) {
      window = sum.constant + 1;
    } else {
      return std::nullopt;
    }
  }
  return is_causal ? std::optional(window) : std::nullopt;
}

/// The scatter of the token's own row to a state, if that is what a stack [..., keys, size] holds.
std::optional<Value> written_cache(Value stack) {
  const std::optional<passes::Repetition> repeated = passes::find_repetition(stack);
  const Value cache = passes::before_restacking(repeated ? repeated->distinct : stack);
  const auto* scatter = cache.node().as<ir::Scatter>();
  if (scatter == nullptr || scatter->combine != ir::Combine::Replace || cache.rank() != 4 ||
      cache.shape()[0] != 1 || cache.node().inputs.size() != 5 ||
      !cache.input(0).node().is<ir::Input>()) {
    return std::nullopt;
  }
  const ir::Size& groups = cache.shape()[1];
  const bool is_own_row = cache.input(2).node().type.elements() == groups &&
                          affine_form(cache.input(2)) == Affine{} &&
                          affine_form(cache.input(3)) == Affine{.index = groups == 1 ? 0 : 1} &&
                          affine_form(cache.input(4)) == Affine{.position = 1};
  return is_own_row ? std::optional(cache) : std::nullopt;
}

/// From [1, keys, heads, size] to a stack.
Value heads_first(Value x) {
  const ir::Shape& shape = x.shape();
  return shape[2] == 1 && x.node().is<ir::Reshape>()
             ? passes::reshape_once(x, {1, 1, shape[1], shape[3]})
             : passes::permute_once(x, {0, 2, 1, 3});
}

/// Attention in any of its forms, with the keys and values as stacks.
struct Found {
  ir::PagedAttention op;
  Value query;
  Value keys;
  Value values;
  std::optional<Value> sinks = std::nullopt;
};

std::optional<Found> match_composite(Value result) {
  const ir::Node& node = result.node();
  if (!node.is<ir::Attention, ir::CachedAttention>() || node.inputs.size() != 4 ||
      result.shape()[0] != 1 || result.shape()[1] != 1) {
    return std::nullopt;
  }
  std::optional<ir::PagedAttention> op;
  if (const auto* cached = node.as<ir::CachedAttention>()) {
    if (affine_form(result.input(3)) == Affine{.position = 1}) {
      op = {.scale = cached->scale, .window = cached->window};
    }
  } else if (const auto window = causal_window(result.input(3));
             window && !node.as<ir::Attention>()->causal) {
    op = {.scale = node.as<ir::Attention>()->scale, .window = *window};
  }
  if (!op) {
    return std::nullopt;
  }
  return Found{*op, result.input(0), heads_first(result.input(1)), heads_first(result.input(2))};
}

/// Skips the factors of a value, and multiplies `scale` by them.
Value unscaled(Value value, double& scale) {
  for (int skipped = 0; skipped < passes::kMaxSkipped; ++skipped) {
    const std::optional<passes::Scaled> scaled = passes::split_scale(value);
    if (!scaled) {
      break;
    }
    scale *= scaled->factor;
    value = scaled->value;
  }
  return value;
}

/// The operand of a softmax, without what has been subtracted from each row as a whole.
Value unshifted(Value scores) {
  scores = beneath<ir::Cast>(scores);
  const bool is_shifted = scores.node().is(ElementOp::Subtract) &&
                          passes::repeated_along_rows(scores.input(1)).has_value();
  return is_shifted ? scores.input(0) : scores;
}

struct Scores {
  Value of_keys;
  std::optional<Value> sinks = std::nullopt;
};

/// What the weights are a softmax of. A sink is one more score, whose weight is left out.
std::optional<Scores> scores_of(Value weights) {
  weights = beneath<ir::Cast>(weights);
  if (weights.node().is<ir::Softmax>()) {
    return Scores{unshifted(weights.input(0))};
  }
  const auto* kept = weights.node().as<ir::Slice>();
  if (kept == nullptr || kept->start != 0 || kept->step != 1) {
    return std::nullopt;
  }
  const Value softmax = beneath<ir::Cast>(weights.input(0));
  if (!softmax.node().is<ir::Softmax>() || softmax.shape().back() != weights.shape().back() + 1) {
    return std::nullopt;
  }
  const Value all = unshifted(softmax.input(0));
  const bool has_sink = all.node().is<ir::Concat>() && all.node().inputs.size() == 2 &&
                        all.input(0).shape() == weights.shape();
  return has_sink ? std::optional(Scores{beneath<ir::Cast>(all.input(0)), all.input(1)})
                  : std::nullopt;
}

/// softmax(scale * q k + mask) v, maybe with a cap on the scores or with sinks.
std::optional<Found> match_written_out(Value result) {
  if (!result.node().is<ir::Matmul>() || result.shape().end()[-2] != 1) {
    return std::nullopt;
  }
  const std::optional<Scores> all = scores_of(result.input(0));
  if (!all) {
    return std::nullopt;
  }
  for (const auto& [scores, mask] : passes::operand_orders(all->of_keys, ElementOp::Add)) {
    ir::PagedAttention op{.has_sinks = all->sinks.has_value()};
    Value product = unscaled(scores, op.scale);
    if (product.node().is(ElementOp::Tanh) && !op.has_sinks) {
      op.soft_cap = op.scale;
      product = unscaled(product.input(0), op.scale);
    }
    const std::optional<std::int64_t> window = causal_window(mask);
    if (window && product.node().is<ir::Matmul>() && product.dtype() == result.dtype() &&
        (op.soft_cap == 0 || passes::is_usable_scale(op.soft_cap))) {
      op.window = *window;
      return Found{op, product.input(0), passes::transpose_matrices(product.input(1)),
                   result.input(1), all->sinks};
    }
  }
  return std::nullopt;
}

/// Each state must be handed on to the next token just as it was written, by one layer.
class Updates {
 public:
  Updates(const StepMethod& step, ir::Graph& graph) {
    for (std::size_t output = 0; output < graph.outputs().size(); ++output) {
      const ir::OutputRole& role = step.method.output_roles[output];
      if (role.kind == ir::OutputRole::Kind::WriteInput) {
        untaken_.emplace(role.input, Value(graph, graph.outputs()[output]));
      }
    }
  }

  /// The state's next value, unless a layer has asked for it before.
  std::optional<Value> take(Value state) {
    const auto entry = untaken_.extract(state.id());
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

 private:
  std::map<ir::ValueId, Value> untaken_;
};

bool is_slice_of_rows(Value value, std::int64_t start, const ir::Size& length) {
  const auto* slice = value.node().as<ir::Slice>();
  return slice != nullptr && slice->axis == 0 && slice->start == start && slice->length == length &&
         slice->step == 1;
}

/// Whether `earlier` is a state, or zeros at position 0, that becomes all rows of `source` but one.
bool is_recurrent(Value earlier, Value source, Updates& updates) {
  const Value reset = beneath<ir::Reshape>(earlier);
  const std::vector is_later = {Affine{.constant = -1, .position = 1}};
  if (!reset.node().is(ElementOp::Select) || passes::number_in(reset.input(2)) != 0 ||
      conditions_of(reset.input(0)) != is_later) {
    return false;
  }
  const std::optional<Value> next = updates.take(beneath<ir::Reshape>(reset.input(1)));
  if (!next) {
    return false;
  }
  const Value rows = beneath<ir::Reshape>(*next);
  return is_slice_of_rows(rows, 1, source.shape()[0] - 1) && rows.input(0).id() == source.id();
}

std::optional<RecurrentLayer> match_recurrent(Value result, Updates& updates) {
  const auto* concat = result.node().as<ir::Concat>();
  if (concat != nullptr && concat->axis == 0 && result.rank() == 2 &&
      result.node().inputs.size() == 2 && result.input(1).shape()[0] == 1 &&
      is_recurrent(result.input(0), result, updates)) {
    return RecurrentLayer{result.id(), result.id()};
  }
  if (!is_slice_of_rows(result, 0, 1) || !result.input(0).node().is<ir::Recurrence>()) {
    return std::nullopt;
  }
  const Value source = result.input(0);
  const bool is_one_token = source.input(ir::Recurrence::kValues).shape()[0] == 1;
  return is_one_token && is_recurrent(source.input(ir::Recurrence::kStates), source, updates)
             ? std::optional(RecurrentLayer{result.id(), source.id()})
             : std::nullopt;
}

class AttentionMatcher {
 public:
  AttentionMatcher(std::int64_t cache_length, Updates& updates, std::vector<AttentionLayer>& layers)
      : cache_length_(cache_length), updates_(updates), layers_(layers) {}

  void try_to_add(Value result) {
    std::optional<Found> found = match_composite(result);
    found = found ? found : match_written_out(result);
    if (!found || ir::compute_type(result.dtype()) != DType::Float32 ||
        !passes::is_usable_scale(found->op.scale)) {
      return;
    }
    const std::optional<Value> keys = written_cache(found->keys);
    const std::optional<Value> values = written_cache(found->values);
    if (!keys || !values || keys->shape()[1] != values->shape()[1]) {
      return;
    }
    AttentionLayer layer{found->op,
                         result.id(),
                         found->query.id(),
                         keys->input(1).id(),
                         values->input(1).id(),
                         keys->shape()[1].value(),
                         keys->shape()[3].value(),
                         values->shape()[3].value()};
    if (found->sinks) {
      layer.sinks = found->sinks->id();
    }
    const std::tuple cache(keys->id(), values->id(), layer.op.window);
    if (const auto owner = owners_.find(cache); owner != owners_.end()) {
      layer.owner = owner->second;
    } else if (takes(*keys) && takes(*values)) {
      owners_.emplace(cache, layers_.size());
    } else {
      return;
    }
    layers_.push_back(layer);
  }

 private:
  bool takes(Value cache) {
    const std::optional<Value> next = updates_.take(cache.input(0));
    return cache.shape()[2] == cache_length_ && next && next->id() == cache.id();
  }

  std::int64_t cache_length_;
  Updates& updates_;
  std::vector<AttentionLayer>& layers_;
  /// By their keys, their values and their window.
  std::map<std::tuple<ir::ValueId, ir::ValueId, std::int64_t>, std::size_t> owners_;
};

}  // namespace

TokenGraph::TokenGraph(const StepMethod& step)
    : graph(passes::replace_matches(for_one_token(step), [](Value) { return std::nullopt; })),
      logits(graph.outputs()[step.logits_output]),
      embedding_width(step.embedding_width) {
  Updates updates(step, graph);
  AttentionMatcher attention(step.cache_length, updates, layers);
  // Matching adds nodes, which nothing uses.
  const ir::ValueId end = graph.size();
  for (ir::ValueId id = 0; id < end; ++id) {
    const Value value(graph, id);
    if (value.node().is<ir::Check>()) {
      require_checks_hold(value, step);
    } else if (const std::optional<RecurrentLayer> layer = match_recurrent(value, updates)) {
      recurrent_layers.push_back(*layer);
    } else {
      attention.try_to_add(value);
    }
  }
  require_pageable(!layers.empty() || !recurrent_layers.empty(),
                   "its attention is not plain causal attention to a cache");
}

}  // namespace envoi::generation
