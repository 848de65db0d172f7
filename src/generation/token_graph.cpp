#include "generation/token_graph.h"

#include <algorithm>
#include <set>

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

/// A step that waits for a check could not be queued ahead, and would fail for all its sequences.
void require_checks_hold(Value check, const StepMethod& step) {
  const auto conditions = conditions_of(check.input(1));
  const auto holds = [&](const Affine& sum) {
    const auto least = [](std::int64_t factor, std::int64_t count) {
      return std::min<std::int64_t>(factor * (count - 1), 0);
    };
    return sum.constant + least(sum.token, step.vocabulary) +
               least(sum.position, step.cache_length) +
               least(sum.index, check.node().type.count()) >=
           0;
  };
  require_pageable(conditions && std::ranges::all_of(*conditions, holds),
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

/// softmax(scale * q k + mask) v, with or without a cap on the scores.
std::optional<Found> match_written_out(Value result) {
  if (!result.node().is<ir::Matmul>() || result.shape().end()[-2] != 1) {
    return std::nullopt;
  }
  const Value softmax = beneath<ir::Cast>(result.input(0));
  if (!softmax.node().is<ir::Softmax>()) {
    return std::nullopt;
  }
  const Value sum = beneath<ir::Cast>(softmax.input(0));
  for (const auto& [scores, mask] : passes::operand_orders(sum, ElementOp::Add)) {
    ir::PagedAttention op;
    Value product = unscaled(scores, op.scale);
    if (product.node().is(ElementOp::Tanh)) {
      op.soft_cap = op.scale;
      product = unscaled(product.input(0), op.scale);
    }
    const std::optional<std::int64_t> window = causal_window(mask);
    if (window && product.node().is<ir::Matmul>() && product.dtype() == result.dtype() &&
        (op.soft_cap == 0 || passes::is_usable_scale(op.soft_cap))) {
      op.window = *window;
      return Found{op, product.input(0), passes::transpose_matrices(product.input(1)),
                   result.input(1)};
    }
  }
  return std::nullopt;
}

}  // namespace

TokenGraph::TokenGraph(const StepMethod& step)
    : graph(passes::replace_matches(for_one_token(step), [](Value) { return std::nullopt; })),
      logits(graph.outputs()[step.logits_output]) {
  // Each state must be handed on to the next token just as it was written, by one layer.
  std::set<std::pair<ir::ValueId, ir::ValueId>> updates;
  for (std::size_t output = 0; output < graph.outputs().size(); ++output) {
    const ir::OutputRole& role = step.method.output_roles[output];
    if (role.kind == ir::OutputRole::Kind::WriteInput) {
      updates.emplace(role.input, graph.outputs()[output]);
    }
  }
  const auto takes = [&](const std::optional<Value>& cache) {
    return cache && cache->shape()[2] == step.cache_length &&
           updates.erase({cache->input(0).id(), cache->id()}) == 1;
  };

  // Matching adds nodes, which nothing uses.
  const ir::ValueId end = graph.size();
  for (ir::ValueId id = 0; id < end; ++id) {
    const Value value(graph, id);
    if (value.node().is<ir::Check>()) {
      require_checks_hold(value, step);
    }
    std::optional<Found> found = match_composite(value);
    found = found ? found : match_written_out(value);
    if (!found || ir::compute_type(value.dtype()) != DType::Float32 ||
        !passes::is_usable_scale(found->op.scale)) {
      continue;
    }
    const std::optional<Value> keys = written_cache(found->keys);
    const std::optional<Value> values = written_cache(found->values);
    if (takes(keys) && takes(values) && keys && values && keys->shape()[1] == values->shape()[1]) {
      layers.push_back({found->op, id, found->query.id(), keys->input(1).id(),
                        values->input(1).id(), keys->shape()[1].value(), keys->shape()[3].value(),
                        values->shape()[3].value()});
    }
  }
  require_pageable(!layers.empty(), "its attention is not plain causal attention to a cache");
}

}  // namespace envoi::generation
