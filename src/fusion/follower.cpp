#include "fusion/follower.h"

#include <algorithm>
#include <cstdlib>

namespace envoi::fusion {
namespace {

/// The index at an element of a grid with rows of `columns`. Nothing if it depends on data or on a
/// dynamic size.
std::optional<std::int64_t> evaluate(const Index& index, std::int64_t element,
                                     std::int64_t columns) {
  ir::Size sum = index.constant();
  for (const Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    const std::optional<std::int64_t> operand = evaluate(atom.operand, element, columns);
    if (!operand || atom.kind == Atom::Kind::Computed) {
      return std::nullopt;
    }
    ir::Size value = ir::floor_divide(*operand, atom.divisor);
    if (atom.kind == Atom::Kind::Variable) {
      value = atom.id == kRow ? element / columns : element % columns;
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
  const std::int64_t columns = follower.body.columns.value();
  const std::int64_t first = evaluate(load.index, 0, columns).value_or(0);
  const std::int64_t distance = std::abs(first - follower.first_column);
  for (std::int64_t element = 0; element < follower.body.rows.value() * columns; ++element) {
    if (evaluate(load.index, element, columns) !=
        partner_of(follower.first_column + element, distance)) {
      return std::nullopt;
    }
  }
  return distance;
}

}  // namespace

std::optional<Follower> as_follower(const Step& step, const Step& gemv) {
  const ir::Size count = step.body.rows * step.body.columns;
  if (step.anchor || !count.is_literal()) {
    return std::nullopt;
  }
  const std::int64_t columns = gemv.body.columns.value();
  const auto loads_result = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::Load && instruction.buffer == gemv.target();
  };
  Follower follower{.first_column = columns, .body = step.body};
  for (const Instruction& instruction : step.body.code) {
    if (loads_result(instruction)) {
      const auto first = evaluate(instruction.index, 0, step.body.columns.value());
      follower.first_column = std::min(follower.first_column, first.value_or(columns));
    }
  }
  if (follower.first_column + count.value() > columns) {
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
