#pragma once

#include <cstdint>
#include <limits>

#include "ir/size.h"

/// What follows for a size from the bounds of its symbols.
namespace envoi::ir {

/// Arithmetic on it rounds outwards, where a double cannot hold every integer.
struct Interval {
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();

  bool operator==(const Interval&) const = default;
};

Interval operator+(const Interval& left, const Interval& right);
Interval operator*(const Interval& left, const Interval& right);

/// Bounds that hold, though they need not be reached.
Interval range_of(const Size& size);

/// These are true only if that can be proved. For literals they are exact.
bool surely_at_most(const Size& left, const Size& right);
bool surely_less(const Size& left, const Size& right);

/// A number for a heuristic to go by: the size where its symbols are large. A literal is itself.
std::int64_t estimate(const Size& size);

}  // namespace envoi::ir
