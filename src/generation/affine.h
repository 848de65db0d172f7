#pragma once

#include <cstdint>
#include <optional>

#include "ir/value.h"

/// What the integers of a graph for one token are, in terms of that token and its position.
namespace envoi::generation {

/// The inputs of a language model's method.
inline constexpr ir::ValueId kTokenInput = 0;
inline constexpr ir::ValueId kPositionInput = 1;
inline constexpr ir::ValueId kEmbeddingInput = 2;

/// The coefficients of a sum. `index` counts the value's own elements.
struct Affine {
  std::int64_t constant = 0;
  std::int64_t token = 0;
  std::int64_t position = 0;
  std::int64_t index = 0;

  bool operator==(const Affine&) const = default;
};

struct Branch {
  ir::ValueId select = 0;
  std::size_t operand = 0;
};

/// Nothing unless the int64 value is such a sum.
std::optional<Affine> affine_form(ir::Value value);

/// Sums that are all at least 0 exactly where the bool value is true, if there are such.
/// With a `branch`, a select counts as that operand of it.
std::optional<std::vector<Affine>> conditions_of(ir::Value value,
                                                 std::optional<Branch> branch = std::nullopt);

}  // namespace envoi::generation
