#include "fusion/follower.h"

#include <algorithm>
#include <cstdlib>

#include "ir/division.h"

namespace envoi::fusion {
namespace {

/// The index at a column of the first row. Nothing if it depends on data or on a dynamic size.
std::optional<std::int64_t> evaluate(const Index& index, std::int64_t column) {
  ir::Size sum = index.constant();
  for (const Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    const std::optional<std::int64_t> operand = evaluate(atom.operand, column);
    if (!operand || atom.kind == Atom::Kind::Computed) {
      return std::nullopt;
    }
    ir::Size value = ir::floor_divide(*operand, atom.divisor);
    if (atom.kind == Atom::Kind::Variable) {
      value = atom.id == kRow ? 0 : column;
    } else if (atom.kind == Atom::Kind::Clamp) {
      value = minimum(maximum(value, atom.min), atom.max);
    } else if (atom.modulus != 0) {
      value = ir::modulo(value, atom.modulus);
    }
    sum = sum + term.factor * value;
  }
  return sum.is_literal() ? std::optional(sum.value()) : std::nullopt;
}

std::int64_t partner_of(std::int64_t column, std::int64_t distance) {
  return distance != 0 && column / distance % 2 == 1 ? column - distance : column + distance;
}

/// How far from each element's own column the load lies: 0 or a partner's distance.
std::optional<std::int64_t> distance_of(const Instruction& load, const Follower& follower) {
  const std::int64_t first = evaluate(load.index, 0).value_or(0);
  const std::int64_t distance = std::abs(first - follower.first_column);
  for (std::int64_t column = 0; column < follower.body.columns.value(); ++column) {
    if (evaluate(load.index, column) != partner_of(follower.first_column + column, distance)) {
      return std::nullopt;
    }
  }
  return distance;
}

/// The same elements in the same order, on a grid of other rows.
Kernel regridded(const Kernel& kernel, const ir::Size& rows, const ir::Size& columns) {
  Kernel result{rows, columns, kernel.code};
  const Index position = result.position();
  for (Instruction& instruction : result.code) {
    instruction.index = substitute(instruction.index, [&](const AtomPtr& atom) {
      if (atom->kind != Atom::Kind::Variable) {
        return Index(atom);
      }
      return atom->id == kRow ? divide(position, kernel.columns) : modulo(position, kernel.columns);
    });
  }
  return result;
}

}  // namespace

std::optional<Follower> as_follower(const Step& step, const Step& leader) {
  const ir::Size& rows = leader.body.rows;
  const ir::Size count = step.body.rows * step.body.columns;
  const ir::Size length = floor_divide(count, rows);
  if (step.anchor || !leader.body.columns.is_literal() || !length.is_literal() ||
      length * rows != count) {
    return std::nullopt;
  }
  const std::int64_t columns = leader.body.columns.value();
  const auto loads_result = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::Load && instruction.buffer == leader.target();
  };
  Follower follower{.first_column = columns, .body = regridded(step.body, rows, length)};
  for (const Instruction& instruction : follower.body.code) {
    if (!loads_result(instruction)) {
      continue;
    }
    if (rows != 1 && instruction.index.stride(kRow) != ir::Size(columns)) {
      return std::nullopt;
    }
    const auto first = evaluate(instruction.index, 0);
    follower.first_column = std::min(follower.first_column, first.value_or(columns));
  }
  if (follower.first_column + length.value() > columns) {
    return std::nullopt;
  }

  for (Instruction& instruction : follower.body.code) {
    if (!loads_result(instruction)) {
      continue;
    }
    const std::optional<std::int64_t> distance = distance_of(instruction, follower);
    if (!distance) {
      return std::nullopt;
    }
    if (*distance != 0) {
      const bool has_other =
          follower.partner_distance != 0 && follower.partner_distance != distance;
      if (has_other || columns % (2 * *distance) != 0) {
        return std::nullopt;
      }
      follower.partner_distance = *distance;
    }
    instruction = {.kind = Instruction::Kind::Anchor,
                   .dtype = instruction.dtype,
                   .index = *distance == 0 ? 0 : 1};
  }
  return follower;
}

}  // namespace envoi::fusion
