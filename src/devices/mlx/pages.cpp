#include "devices/mlx/pages.h"

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

#include "devices/mlx/attention.h"
#include "devices/mlx/operators.h"
#include "ir/value.h"

namespace envoi::mlx_device {
namespace {

using Operand = ir::PagedAttention::Operand;

bool is_one_run(const std::vector<int>& numbers) {
  const auto is_gap = [](int before, int after) { return after != before + 1; };
  return std::ranges::adjacent_find(numbers, is_gap) == numbers.end();
}

/// Places along an axis. Where they follow each other, they are a slice and need no kernel.
struct Selection {
  int first = 0;
  int count = 0;
  std::optional<mx::array> indices = std::nullopt;

  static Selection of(const std::vector<int>& places) {
    Selection selection{places[0], to_int(std::ssize(places))};
    if (!is_one_run(places)) {
      selection.indices = copy_to_mlx(places.data(), {selection.count}, mx::int32);
    }
    return selection;
  }

  [[nodiscard]] mx::array from(const mx::array& x, int axis) const {
    if (indices) {
      return mx::take(x, *indices, axis);
    }
    mx::Shape start(x.ndim(), 0);
    mx::Shape stop = x.shape();
    start[axis] = first;
    stop[axis] = first + count;
    return mx::slice(x, start, stop);
  }
};

/// One sequence's queries, and the positions that any of them sees.
struct Span {
  int first_token;
  int queries;
  int first_key;
  int keys;
  std::span<const std::int64_t> pages;
};

/// One call of MLX's attention: one span, or several of one query each.
struct Batch {
  int spans;
  Selection tokens;
  /// Rows of the pool. Their indices, if they have any, are [spans, G, keys] and count each head's.
  Selection rows;
  Sight sight;
};

struct Layout {
  std::vector<Batch> batches;
  /// Where each token's result is among those of all the batches.
  Selection order;
};

struct PoolSizes {
  int page_size;
  int groups;
};

std::vector<Span> read_spans(const ir::Node& node, Call& call) {
  const std::int64_t window = node.as<ir::PagedAttention>()->window;
  const std::span<const std::int64_t> fields = call.read(node.inputs[Operand::kSpans]);
  const std::span<const std::int64_t> table = call.read(node.inputs[Operand::kTable]);
  const std::size_t count = fields.size() / 3;
  const std::size_t width = table.size() / count;
  std::vector<Span> spans;
  for (std::size_t span = 0; span < count; ++span) {
    const std::int64_t queries = fields[3 * span + 1];
    const std::int64_t position = fields[3 * span + 2];
    const std::int64_t first_key = window > 0 && position >= window ? position - window + 1 : 0;
    spans.push_back({to_int(fields[3 * span]), to_int(queries), to_int(first_key),
                     to_int(position + queries - first_key), table.subspan(span * width, width)});
  }
  return spans;
}

Batch make_batch(const std::vector<Span>& spans, const std::vector<int>& tokens,
                 const ir::PagedAttention& op, PoolSizes sizes) {
  const int count = to_int(std::ssize(spans));
  const int keys = std::ranges::max(spans, {}, &Span::keys).keys;
  std::vector<int> rows;
  std::vector<int> lengths;
  for (const Span& span : spans) {
    lengths.push_back(span.keys);
    for (int at = span.first_key; at < span.first_key + span.keys; ++at) {
      rows.push_back(
          to_int(span.pages[at / sizes.page_size] * sizes.page_size + at % sizes.page_size));
    }
    // The padding repeats a row of the span's own, since a masked NaN would still reach the result.
    rows.resize(lengths.size() * keys, rows.back());
  }
  Batch batch{count, Selection::of(tokens), {rows[0], keys}};
  if (count > 1 || !is_one_run(rows)) {
    const mx::array row = copy_to_mlx(rows.data(), {count, 1, keys}, mx::int32);
    const mx::array head = mx::expand_dims(mx::arange(sizes.groups), 1);
    batch.rows.indices = row * mx::array(sizes.groups) + head;
  }
  if (std::ranges::min(lengths) < keys) {
    batch.sight.mask = mx::arange(keys) < copy_to_mlx(lengths.data(), {count, 1, 1, 1}, mx::int32);
  } else {
    const Sight causal = causal_sight(spans[0].queries, keys, op.window);
    batch.sight = op.soft_cap > 0 ? as_mask(causal, spans[0].queries, keys) : causal;
  }
  return batch;
}

/// Spans of one query share a batch if their lengths are within a factor of two, which bounds the
/// padding.
Layout lay_out(const std::vector<Span>& spans, const ir::PagedAttention& op, PoolSizes sizes) {
  std::vector<std::vector<Span>> members;
  std::map<std::size_t, std::size_t> by_length;
  for (const Span& span : spans) {
    std::size_t batch = members.size();
    if (span.queries == 1) {
      const std::size_t length_class = std::bit_width(static_cast<unsigned>(span.keys));
      batch = by_length.try_emplace(length_class, batch).first->second;
    }
    members.resize(std::max(members.size(), batch + 1));
    members[batch].push_back(span);
  }
  std::vector<Batch> batches;
  std::vector<int> order(spans.back().first_token + spans.back().queries);
  int place = 0;
  for (const std::vector<Span>& together : members) {
    std::vector<int> tokens;
    for (const Span& span : together) {
      for (int token = span.first_token; token < span.first_token + span.queries; ++token) {
        tokens.push_back(token);
        order[token] = place++;
      }
    }
    batches.push_back(make_batch(together, tokens, op, sizes));
  }
  return {std::move(batches), Selection::of(order)};
}

/// As [1, N * P, G, size]. Scales have the size 1.
mx::Shape shape_by_rows(const ir::Type& pool) {
  const ir::Dims dims = pool.dims();
  return {1, to_int(dims[0] * dims[1]), to_int(dims[2]), dims.size() > 3 ? to_int(dims[3]) : 1};
}

/// The batch's part of a pool operand, as [spans, G, keys, size].
mx::array seen_part(ir::ValueId pool, const Batch& batch, Call& call) {
  const std::optional<ir::ValueId> source = positions_first(call.graph(), pool);
  const mx::array rows = source ? call[*source] : mx::swapaxes(call[pool], 1, 2);
  ir::Type type = call.graph()[pool].type;
  std::swap(type.shape[1], type.shape[2]);
  const mx::Shape shape = shape_by_rows(type);
  if (batch.rows.indices) {
    return batch.rows.from(mx::reshape(rows, {-1, shape[3]}), 0);
  }
  return mx::swapaxes(batch.rows.from(mx::reshape(rows, shape), 1), 1, 2);
}

}  // namespace

std::optional<ir::ValueId> positions_first(const ir::Graph& graph, ir::ValueId pool) {
  const ir::Node& node = graph[pool];
  if (!node.is<ir::Permute, ir::Reshape>()) {
    return std::nullopt;
  }
  ir::Dims axes = {0, 2, 1, 3};
  axes.resize(node.type.rank());
  const ir::ValueId source = node.inputs[0];
  // With one group, the Permute has been simplified.
  const bool is_swap = node.is<ir::Permute>()
                           ? node.as<ir::Permute>()->axes == axes
                           : node.type.shape[1] == 1 &&
                                 graph[source].type.shape == ir::permuted(node.type.shape, axes);
  return is_swap ? std::optional(source) : std::nullopt;
}

std::optional<ir::ValueId> written_input(const ir::Graph& graph, ir::ValueId id) {
  const auto writes_rows = [&](const ir::Node& node) {
    return node.is<ir::Scatter>() && node.as<ir::Scatter>()->combine == ir::Combine::Replace &&
           node.inputs.size() <= 4 && graph[node.inputs[2]].type.rank() == 1;
  };
  ir::ValueId data = id;
  while (writes_rows(graph[data])) {
    data = graph[data].inputs[0];
  }
  return data != id && graph[data].is<ir::Input>() ? std::optional(data) : std::nullopt;
}

mx::array write_rows(const ir::Node& node, const ArrayBuffer& pool, Call& call) {
  // A slot of a recurrent state is a page of one row, in which any offset is clamped to 0.
  const ir::Size& slots = node.type.shape[0];
  const ir::Shape as_pages = {slots, 1, 1, floor_divide(node.type.elements(), slots)};
  const ir::Type type = node.inputs.size() == 4 ? node.type : ir::Type{node.type.dtype, as_pages};
  const mx::Shape shape = shape_by_rows(type);
  const std::int64_t page_size = type.shape[1].value();
  const Selection& rows =
      call.shared({node.inputs[2], node.inputs.back(), shape[1], page_size}, [&] {
        const std::span<const std::int64_t> pages = call.read(node.inputs[2]);
        const std::span<const std::int64_t> offsets = call.read(node.inputs.back());
        std::vector<int> places(pages.size());
        for (std::size_t token = 0; token < places.size(); ++token) {
          const std::int64_t page =
              std::clamp<std::int64_t>(pages[token], 0, shape[1] / page_size - 1);
          places[token] =
              to_int(page * page_size + std::clamp<std::int64_t>(offsets[token], 0, page_size - 1));
        }
        return Selection::of(places);
      });
  const mx::array updates = call[node.inputs[1]];
  const mx::array target = pool.writable_view(shape, updates.dtype());
  // An update of the whole pool would simply replace it.
  if (!rows.indices && rows.count < shape[1]) {
    return mx::slice_update(target, mx::reshape(updates, {1, rows.count, shape[2], shape[3]}),
                            mx::Shape{0, rows.first, 0, 0},
                            {1, rows.first + rows.count, shape[2], shape[3]});
  }
  return mx::scatter(target, rows.indices ? *rows.indices : mx::arange(rows.count),
                     mx::reshape(updates, {rows.count, 1, 1, shape[2], shape[3]}), 1);
}

mx::array paged_attention(const ir::Node& node, Call& call) {
  const ir::PagedAttention& op = *node.as<ir::PagedAttention>();
  const mx::Shape pool = to_mlx(call.graph()[node.inputs[Operand::kKeys]].type.shape);
  const ir::Dims key = {node.inputs[Operand::kSpans],
                        node.inputs[Operand::kTable],
                        op.window,
                        op.soft_cap > 0 ? 1 : 0,
                        pool[1],
                        pool[2]};
  const Layout& layout = call.shared(key, [&] {
    return lay_out(read_spans(node, call), op, {.page_size = pool[2], .groups = pool[1]});
  });

  const mx::array queries = call[node.inputs[Operand::kQueries]];
  Arrays results;
  for (const Batch& batch : layout.batches) {
    const mx::array own = batch.tokens.from(queries, 0);
    Arrays in = {mx::swapaxes(mx::unflatten(own, 0, {batch.spans, -1}), 1, 2)};
    for (const std::size_t part : {Operand::kKeys, Operand::kValues}) {
      mx::array rows = seen_part(node.inputs[part], batch, call);
      if (rows.dtype() == mx::int8) {
        const std::size_t scales = part + Operand::kKeyScales - Operand::kKeys;
        rows = rows * seen_part(node.inputs[scales], batch, call);
      }
      in.push_back(mx::astype(rows, queries.dtype()));
    }
    if (op.has_sinks) {
      in.push_back(mx::astype(call[node.inputs.back()], queries.dtype()));
    }
    const mx::array result = attend(in, op.scale, batch.sight, op.soft_cap);
    results.push_back(mx::flatten(mx::swapaxes(result, 1, 2), 0, 1));
  }
  return layout.order.from(mx::concatenate(results, 0), 0);
}

}  // namespace envoi::mlx_device
