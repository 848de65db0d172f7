#include "devices/cpu/tile/regrid.h"

#include <algorithm>
#include <set>

#include "devices/cpu/tile/index_walk.h"

namespace envoi::cpu {
namespace {

using bound::Atom;
using bound::Index;

constexpr std::int64_t kShortestRow = 16;
constexpr std::int64_t kLongestRow = 4096;
constexpr std::int64_t kSampledElements = 256;

bool depends_only_on_column(const Atom& atom) {
  if (atom.kind == Atom::Kind::Variable || atom.kind == Atom::Kind::Computed) {
    return atom.kind == Atom::Kind::Variable && atom.id == fusion::kColumn;
  }
  return std::ranges::all_of(atom.operand.terms(), [](const bound::Term& term) {
    return depends_only_on_column(*term.atom);
  });
}

/// Adds the lengths, in elements of the grid, after which a digit of `index` changes or starts
/// again.
void add_periods(const Index& index, std::int64_t columns, std::set<std::int64_t>& periods) {
  for (const bound::Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    add_periods(atom.operand, columns, periods);
    for (const std::int64_t period : {atom.divisor, atom.divisor * atom.modulus}) {
      if (period > 1 && period <= kLongestRow) {
        periods.insert({period, period * columns});
      }
    }
  }
}

bound::Kernel on_grid(const bound::Kernel& kernel, std::int64_t columns) {
  bound::Kernel result = kernel;
  result.rows = kernel.rows * kernel.columns / columns;
  result.columns = columns;
  const Index position = bound::variable(fusion::kRow, result.rows) * columns +
                         bound::variable(fusion::kColumn, columns);
  const auto leaf = [&](const bound::AtomPtr& atom) {
    if (atom->kind != Atom::Kind::Variable) {
      return Index(atom);
    }
    return atom->id == fusion::kRow ? divide(position, kernel.columns)
                                    : modulo(position, kernel.columns);
  };
  for (bound::Instruction& instruction : result.code) {
    instruction.index = substitute(instruction.index, leaf);
  }
  return result;
}

/// With `tabulated`, what depends on the column alone is left out.
bool has_small_pieces(const bound::Kernel& kernel, bool tabulated) {
  return std::ranges::any_of(kernel.code, [&](const bound::Instruction& instruction) {
    const Index& index = instruction.index;
    return mean_piece_size(tabulated ? index + column_part(index) * -1 : index, kernel.rows,
                           kernel.columns) < kSmallPiece;
  });
}

}  // namespace

Index column_part(const Index& index) {
  Index part;
  for (const bound::Term& term : index.terms()) {
    if (depends_only_on_column(*term.atom)) {
      part = part + Index(term.atom) * term.factor;
    }
  }
  return part;
}

double mean_piece_size(const Index& index, std::int64_t rows, std::int64_t columns) {
  if (index.is_affine()) {
    return kSampledElements;
  }
  columns = std::min(columns, kSampledElements);
  const Box sample{0, 0, std::min(rows, kSampledElements / columns), columns};
  double pieces = 0;
  cover(sample, [&](Box& piece) {
    linearize(index, ZeroComputations(), piece);
    ++pieces;
  });
  return static_cast<double>(sample.count()) / pieces;
}

std::optional<bound::Kernel> with_longer_rows(const bound::Kernel& kernel) {
  const std::int64_t count = kernel.rows * kernel.columns;
  const bool may_gain =
      (kernel.rows == 1 || kernel.columns < kSmallPiece) && count > kSampledElements;
  if (!may_gain || !has_small_pieces(kernel, false)) {
    return std::nullopt;
  }
  std::set<std::int64_t> periods;
  for (const bound::Instruction& instruction : kernel.code) {
    add_periods(instruction.index, kernel.rows == 1 ? 1 : kernel.columns, periods);
  }
  for (const std::int64_t columns : periods) {
    if (columns >= kShortestRow && columns <= kLongestRow && count % columns == 0) {
      if (bound::Kernel longer = on_grid(kernel, columns); !has_small_pieces(longer, true)) {
        return longer;
      }
    }
  }
  return std::nullopt;
}

}  // namespace envoi::cpu
