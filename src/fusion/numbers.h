#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>

#include "ir/bounds.h"
#include "ir/division.h"

/// What ir has for sizes, for plain numbers, so that index arithmetic is written once for both.
namespace envoi::fusion {

inline bool surely_at_most(std::int64_t left, std::int64_t right) {
  return left <= right;
}

inline bool surely_less(std::int64_t left, std::int64_t right) {
  return left < right;
}

inline std::int64_t estimate(std::int64_t number) {
  return number;
}

inline std::int64_t minimum(std::int64_t left, std::int64_t right) {
  return std::min(left, right);
}

inline std::int64_t maximum(std::int64_t left, std::int64_t right) {
  return std::max(left, right);
}

/// The divisor is positive.
inline std::int64_t floor_divide(std::int64_t number, std::int64_t divisor) {
  return number / divisor - (number % divisor < 0 ? 1 : 0);
}

inline std::optional<std::int64_t> exact_quotient(std::int64_t number, std::int64_t divisor) {
  return number % divisor == 0 ? std::optional(number / divisor) : std::nullopt;
}

inline std::int64_t common_factor(std::int64_t left, std::int64_t right) {
  return std::gcd(left, right);
}

}  // namespace envoi::fusion
