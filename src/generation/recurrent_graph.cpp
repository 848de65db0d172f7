#include "generation/recurrent_graph.h"

#include "recipes/formula.h"
#include "recipes/spans.h"

namespace envoi::generation {
namespace {

using ir::Shape;
using ir::Size;
using ir::Value;
using recipes::spread;
using recipes::take;
using enum recipes::SpanField;

}  // namespace

Value RecurrentGraph::span_field(std::int64_t field) const {
  return reshape(slice(inputs_.spans, 1, field, 1), inputs_.sources.shape());
}

Value RecurrentGraph::recur(bool is_delta, ir::Values operands, Value& pool) const {
  const Size tokens = inputs_.owners.shape()[0];
  operands.insert(operands.end(), {pool, inputs_.spans, inputs_.sources});
  const Value result = emit(ir::PagedRecurrence{is_delta}, operands);
  Shape shape = pool.shape();
  shape[0] = inputs_.targets.shape()[0];
  const Value states = reshape(slice(result, 0, tokens, shape[0] * shape[1]), shape);
  pool = emit(ir::Scatter{}, {pool, states, inputs_.targets});
  return slice(result, 0, 0, tokens);
}

/// [tokens, earlier + 1], in a table that has the earlier rows of every span, and then the step's.
Value RecurrentGraph::places_of_windows(std::int64_t earlier) const {
  ir::Graph& graph = inputs_.spans.graph();
  const Shape shape = {inputs_.owners.shape()[0], earlier + 1};
  const Value reached = coordinates(graph, shape, 0) + coordinates(graph, shape, 1);
  const Value in_span = reached - spread(take(span_field(kFirstToken), inputs_.owners), shape);
  const Value count = full_of_size(reached, earlier);
  const Value stored = spread(inputs_.owners, shape) * count + in_span;
  const Value fresh = reached + full_of_size(reached, (inputs_.sources.shape()[0] - 1) * earlier);
  return select(in_span < count, stored, fresh);
}

Value RecurrentGraph::with_history(Value rows, Value& pool) {
  const std::int64_t earlier = pool.shape()[1].value();
  const Value stored = take(pool, inputs_.sources);
  const Value is_first = recipes::is(span_field(kFirstPosition), 0);
  const Value known = recipes::select(spread(is_first, stored.shape()), 0, stored);
  const Value table =
      ir::concat({reshape(known, {stored.shape()[0] * earlier, rows.shape()[1]}), rows}, 0);
  const Value places = places_of_windows(earlier);
  const Value last_tokens = recipes::operator-(span_field(kFirstToken) + span_field(kCount), 1);
  writes_.push_back({&pool, take(table, slice(take(places, last_tokens), 1, 1, earlier))});
  return take(table, places);
}

void RecurrentGraph::write_histories() {
  for (const auto& [pool, rows] : writes_) {
    *pool = emit(ir::Scatter{}, {*pool, rows, inputs_.targets});
  }
}

}  // namespace envoi::generation
