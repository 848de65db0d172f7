#pragma once

#include <optional>

#include "ir/size.h"

/// Divisibility of sizes, whatever the values of their symbols.
namespace envoi::ir {

/// dividend == quotient * divisor + remainder.
struct Division {
  Size quotient;
  Size remainder;
};

/// Polynomial long division, with integer coefficients. A literal divisor is not 0, and takes from
/// the constant what Python's `//` would.
Division divide_terms(const Size& dividend, const Size& divisor);

/// Nothing unless the division always leaves no remainder.
std::optional<Size> exact_quotient(const Size& dividend, const Size& divisor);

inline bool is_multiple(const Size& size, const Size& unit) {
  return exact_quotient(size, unit).has_value();
}

/// A positive divisor of both. It is the greatest for literals, and for most products of sizes.
Size common_factor(const Size& left, const Size& right);

}  // namespace envoi::ir
