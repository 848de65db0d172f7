#include "recipes/elimination.h"

#include <algorithm>

#include "recipes/formula.h"

namespace envoi::recipes {
namespace {

using ir::EliminationKind;
using ir::Shape;
using ir::Values;

// Every value here is [matrices, rows, columns].
constexpr std::int64_t kRows = 1;
constexpr std::int64_t kColumns = 2;

/// Each column costs a few passes over its panel, and each panel a matmul over the rest.
constexpr std::int64_t kPanelWidth = 32;

Value line(Value x, std::int64_t axis, std::int64_t position) {
  return slice(x, axis, position, 1);
}

Value from(Value x, std::int64_t axis, std::int64_t start) {
  return slice(x, axis, start, x.shape()[axis] - start);
}

Value along(Value x, std::int64_t axis) {
  return coordinates(x.graph(), x.shape(), axis);
}

Value after(Value x, std::int64_t axis, std::int64_t position) {
  return along(x, axis) > static_cast<double>(position);
}

Value outer(Value column, Value row, const Shape& shape) {
  return broadcast(column, shape) * broadcast(row, shape);
}

/// A reordering of rows, as [matrices, rows, 1]: where each comes from, and its sign.
struct Exchange {
  Value source;
  Value sign;

  [[nodiscard]] Value moved(Value x) const {
    const Shape rows = {x.shape()[0], x.shape()[kRows]};
    return emit(ir::Gather{}, {x, coordinates(x.graph(), rows, 0), reshape(source, rows)});
  }
  [[nodiscard]] Value applied(Value x) const { return moved(x) * broadcast(sign, x.shape()); }
};

/// Brings the largest entry from row `k` on to that row.
Exchange choose_pivot(Value column, std::int64_t k) {
  const Value found = reduce(ir::Reduction::ArgMaximum, abs(from(column, kRows, k)), {kRows});
  const Value row = along(column, kRows);
  const Value here = full_like(row, static_cast<double>(k));
  const Value pivot = broadcast(found, column.shape()) + here;
  const Value moves_up = equal(row, here) & not_equal(pivot, here);
  return {select(moves_up, pivot, select(equal(row, pivot), here, row)),
          select(moves_up, -1, full_like(column, 1))};
}

/// Leaves the multipliers under the diagonal, and adds its swaps to `total`.
Value factor_panel(EliminationKind kind, Value panel, Exchange& total) {
  for (std::int64_t k = 0; k < panel.shape()[kColumns].value(); ++k) {
    if (kind == EliminationKind::Pivoted) {
      const Exchange swap = choose_pivot(line(panel, kColumns, k), k);
      panel = swap.applied(panel);
      total = {swap.moved(total.source), swap.applied(total.sign)};
    }
    const Value column = line(panel, kColumns, k);
    const Value pivot = broadcast(line(column, kRows, k), column.shape());
    const Value multiples = select(is(column, 0), column, column / pivot);
    const Value is_below = after(panel, kRows, k);
    if (kind != EliminationKind::Triangular) {
      const Value reduced = panel - outer(multiples, line(panel, kRows, k), panel.shape());
      panel = select(is_below & after(panel, kColumns, k), reduced, panel);
    }
    const Value is_multiple = is_below & is(along(panel, kColumns), static_cast<double>(k));
    panel = select(is_multiple, broadcast(multiples, panel.shape()), panel);
  }
  return panel;
}

/// Forward substitution with the multipliers under the diagonal of `square`.
Value substitute(Value square, Value x) {
  for (std::int64_t k = 0; k + 1 < square.shape()[kColumns].value(); ++k) {
    const Value reduced = x - outer(line(square, kColumns, k), line(x, kRows, k), x.shape());
    x = select(after(x, kRows, k), reduced, x);
  }
  return x;
}

}  // namespace

Value eliminate(const ir::Eliminate& op, Value x, const Multiply& multiply) {
  const std::int64_t rows = x.shape().end()[-2].value();
  const std::int64_t columns = x.shape().back().value();
  const Value whole = reshape(x, {x.node().type.count() / (rows * columns), rows, columns});
  const bool is_triangular = op.kind == EliminationKind::Triangular;
  const ir::Literal zero{x.dtype(), 0};

  Values finished;
  // The rows that are not finished. Of a triangular matrix, only their right-hand sides.
  Value rest = is_triangular ? from(whole, kColumns, rows) : whole;
  for (std::int64_t first = 0; first < rows; first += kPanelWidth) {
    const std::int64_t width = std::min(kPanelWidth, rows - first);
    const Value unfinished = from(from(whole, kRows, first), kColumns, first);
    Value panel = slice(is_triangular ? unfinished : rest, kColumns, 0, width);
    const Value column = line(panel, kColumns, 0);
    Exchange exchange{along(column, kRows), full_like(column, 1)};
    panel = factor_panel(op.kind, panel, exchange);

    const Value square = slice(panel, kRows, 0, width);
    Values parts = {select(along(square, kColumns) < along(square, kRows), 0, square)};
    if (is_triangular && first + width < rows) {
      parts.push_back(
          slice(slice(unfinished, kRows, 0, width), kColumns, width, rows - first - width));
    }
    rest = is_triangular ? rest : from(rest, kColumns, width);
    const bool has_columns = rest.shape()[kColumns] != 0;
    if (has_columns) {
      rest = op.kind == EliminationKind::Pivoted ? exchange.applied(rest) : rest;
      parts.push_back(substitute(square, slice(rest, kRows, 0, width)));
    }
    if (has_columns && first + width < rows) {
      rest = from(rest, kRows, width) - multiply(from(panel, kRows, width), parts.back());
    }
    finished.push_back(pad(concat(parts, kColumns), {0, 0, first}, {0, 0, 0}, zero));
  }
  return reshape(concat(finished, kRows), x.shape());
}

}  // namespace envoi::recipes
