#include "devices/cuda/generate/follower.h"

#include <algorithm>
#include <cstdlib>

namespace envoi::cuda {
namespace {

using fusion::Atom;
using fusion::Index;
using fusion::Instruction;

/// The index at an element of a grid with rows of `columns`. Nothing if it depends on data.
std::optional<std::int64_t> evaluate(const Index& index, std::int64_t element,
                                     std::int64_t columns) {
  std::int64_t sum = index.constant();
  for (const fusion::Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    const std::optional<std::int64_t> operand = evaluate(atom.operand, element, columns);
    if (!operand || atom.kind == Atom::Kind::Computed) {
      return std::nullopt;
    }
    std::int64_t value = *operand / atom.divisor;
    if (atom.kind == Atom::Kind::Variable) {
      value = atom.id == fusion::kRow ? element / columns : element % columns;
    } else if (atom.kind == Atom::Kind::Clamp) {
      value = std::clamp(value, atom.min, atom.max);
    } else if (atom.modulus != 0) {
      value %= atom.modulus;
    }
    sum += term.factor * value;
  }
  return sum;
}

std::int64_t partner_of(std::int64_t column, std::int64_t distance) {
  return distance != 0 && column / distance % 2 == 1 ? column - distance : column + distance;
}

/// How far from each element's own column the load lies: 0 or a partner's distance.
std::optional<std::int64_t> distance_of(const Instruction& load, const Follower& follower) {
  const fusion::Kernel& body = follower.body;
  const std::int64_t first = evaluate(load.index, 0, body.columns).value_or(0);
  const std::int64_t distance = std::abs(first - follower.first_column);
  for (std::int64_t element = 0; element < body.rows * body.columns; ++element) {
    if (evaluate(load.index, element, body.columns) !=
        partner_of(follower.first_column + element, distance)) {
      return std::nullopt;
    }
  }
  return distance;
}

}  // namespace

std::optional<Follower> as_follower(const fusion::Step& step, const fusion::Step& matvec) {
  const std::int64_t columns = matvec.body.columns;
  const auto loads_result = [&](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::Load && instruction.buffer == matvec.target();
  };
  Follower follower{.first_column = columns, .body = step.body};
  for (const Instruction& instruction : step.body.code) {
    if (loads_result(instruction)) {
      const auto first = evaluate(instruction.index, 0, step.body.columns);
      follower.first_column = std::min(follower.first_column, first.value_or(columns));
    }
  }
  if (step.anchor || follower.first_column + step.body.rows * step.body.columns > columns) {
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

}  // namespace envoi::cuda
