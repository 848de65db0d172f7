#include "recipes/paged_attention.h"

#include "recipes/formula.h"
#include "recipes/spans.h"

namespace envoi::recipes {
namespace {

using ir::Shape;
using ir::Size;
using Operand = ir::PagedAttention::Operand;

Value quotient(Value x, const Size& divisor) {
  return apply(ElementOp::RawQuotient, {x, full_of_size(x, divisor)});
}

/// For each number below `count`, the last of the ascending `starts` that is not after it.
Value owners(Value starts, const Size& count) {
  const Shape pairs = {starts.shape()[0], count};
  const Value has_begun = spread(starts, pairs) <= coordinates(starts.graph(), pairs, 1);
  return reshape(reduce(ir::Reduction::Sum, cast(has_begun, DType::Int64), {0}), {count}) - 1;
}

/// Whether a key lies between the first that is seen from `first` and the position `last`.
Value is_seen(Value key, Value first, Value last, std::int64_t window) {
  const Value is_past = key <= last;
  return window == 0 ? is_past : is_past & (first - key < static_cast<double>(window));
}

/// As [tiles, W * P, G, size], with zeros in the rows that none of a tile's `positions` sees.
Value gather_rows(const ir::PagedAttention& op, const ir::Values& inputs, Operand pool, Value table,
                  Value positions) {
  Value pages = take(inputs[pool], table);
  if (pages.dtype() == DType::Int8) {
    const std::size_t scales = pool + Operand::kKeyScales - Operand::kKeys;
    pages = cast(pages, DType::Float32) * spread(take(inputs[scales], table), pages.shape());
  }
  const Shape sizes = pages.shape();
  const Shape places = {sizes[0], sizes[1] * sizes[3]};
  const Value rows =
      reshape(permute(cast(pages, inputs[Operand::kQueries].dtype()), {0, 1, 3, 2, 4}),
              {places[0], places[1], sizes[2], sizes[4]});
  const Value first = broadcast(slice(positions, 1, 0, 1), places);
  const Value last = broadcast(slice(positions, 1, positions.shape()[1] - 1, 1), places);
  const Value seen = is_seen(coordinates(rows.graph(), places, 1), first, last, op.window);
  return select(spread(seen, rows.shape()), rows, full_like(rows, 0));
}

}  // namespace

Value paged_attention(const ir::PagedAttention& op, const ir::Values& inputs,
                      const DenseAttention& attend) {
  const Value queries = inputs[Operand::kQueries];
  ir::Graph& graph = queries.graph();
  const Size tokens = queries.shape()[0];
  const Size spans = inputs[Operand::kSpans].shape()[0];
  const auto field = [&](SpanField name) {
    return reshape(slice(inputs[Operand::kSpans], 1, name, 1), {spans});
  };
  const auto numbers = [&](const Size& count) { return emit(graph, ir::Iota{count}); };

  // This numbering leaves room for each span's tiles, and for no more where all spans are alike.
  const Size length = floor_divide(tokens - 1, spans) + 1;
  const Shape tiles = {floor_divide(tokens - spans, length) + spans, length};
  const Value first_tiles = quotient(field(kFirstToken) - numbers(spans), length) + numbers(spans);
  const Value span = owners(first_tiles, tiles[0]);
  const auto of_tile = [&](SpanField name) { return spread(take(field(name), span), tiles); };
  const Value tile = spread(numbers(tiles[0]) - take(first_tiles, span), tiles);
  // The padding repeats a span's last query.
  const Value query = smaller(tile * full_of_size(tile, length) + coordinates(graph, tiles, 1),
                              of_tile(kCount) - 1);

  const Value positions = of_tile(kFirstPosition) + query;
  const Value table = take(inputs[Operand::kTable], span);
  const Value keys = gather_rows(op, inputs, Operand::kKeys, table, positions);
  const Value values = gather_rows(op, inputs, Operand::kValues, table, positions);
  Shape pairs = {tiles[0], 1, length, keys.shape()[1]};
  const Value position = spread(reshape(positions, {tiles[0], 1, length}), pairs);
  const Value mask = is_seen(coordinates(graph, pairs, 3), position, position, op.window);
  pairs[1] = queries.shape()[1];
  const Value results = attend({.scale = op.scale}, {take(queries, of_tile(kFirstToken) + query),
                                                     keys, values, broadcast(mask, pairs)});

  const Value own_span = owners(field(kFirstToken), tokens);
  const Value first_row = take(first_tiles, own_span) * full_of_size(own_span, length);
  return take(reshape(results, {tiles[0] * length, pairs[1], values.shape()[3]}),
              first_row + numbers(tokens) - take(field(kFirstToken), own_span));
}

}  // namespace envoi::recipes
