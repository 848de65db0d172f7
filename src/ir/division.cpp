#include "ir/division.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <numeric>

#include "ir/polynomial.h"

namespace envoi::ir {
namespace {

/// Stopping early only leaves a larger remainder.
constexpr int kMaxDivisionSteps = 64;

bool divides(std::int64_t divisor, std::int64_t number) {
  return divisor == -1 || number % divisor == 0;
}

/// std::gcd cannot take the lowest integer.
std::int64_t gcd(std::int64_t left, std::int64_t right) {
  constexpr std::int64_t kLowest = std::numeric_limits<std::int64_t>::min();
  return left == kLowest || right == kLowest ? 1 : std::gcd(left, right);
}

std::optional<Monomial> divide_term(const Monomial& term, const Monomial& divisor) {
  Monomial quotient;
  auto next = divisor.factors.begin();
  for (const FactorPtr& factor : term.factors) {
    if (next != divisor.factors.end() && is_same(factor, *next)) {
      ++next;
    } else {
      quotient.factors.push_back(factor);
    }
  }
  if (next != divisor.factors.end() || !divides(divisor.coefficient, term.coefficient)) {
    return std::nullopt;
  }
  quotient.coefficient = checked_floor_divide(term.coefficient, divisor.coefficient);
  return quotient;
}

/// The greatest monomial that divides both.
Monomial common_term(const Monomial& left, const Monomial& right) {
  Monomial common{gcd(left.coefficient, right.coefficient), {}};
  std::ranges::set_intersection(left.factors, right.factors, std::back_inserter(common.factors),
                                comes_before);
  return common;
}

/// The greatest monomial that divides every term.
Monomial content_of(const Size& size) {
  Monomial content = size.constant() != 0 ? Monomial{size.constant(), {}} : size.terms()[0];
  content.coefficient = gcd(content.coefficient, 0);
  for (const Monomial& term : size.terms()) {
    content = common_term(content, term);
  }
  return content;
}

Size unsimplified_quotient(const Size& dividend, const Size& divisor) {
  const Interval top = range_of(dividend);
  const Interval bottom = range_of(divisor);
  Interval range;
  if (divisor.is_literal() && bottom.low == bottom.high) {
    range = {std::floor(top.low / bottom.low), std::floor(top.high / bottom.low)};
  } else if (top.low >= 0 && bottom.low >= 1) {
    range = {0, std::floor(top.high / bottom.low)};
  }
  return size_of({Size::Kind::FloorDivide, 0, dividend, divisor, range});
}

/// No term of `remainder` is a multiple of the positive `divisor`.
Size floor_of_remainder(const Size& remainder, std::int64_t divisor) {
  std::int64_t shared = divisor;
  for (const Monomial& term : remainder.terms()) {
    shared = gcd(shared, term.coefficient);
  }
  if (shared > 1) {
    return floor_divide(divide_terms(remainder, shared).quotient, divisor / shared);
  }
  // A stack of strided convolutions divides once: (x // a + y) // b == (x + a y) // (a b).
  constexpr std::int64_t kMaxMergedDivisor = 1 << 15;
  for (const Monomial& term : remainder.terms()) {
    const Factor& inner = *term.factors[0];
    if (term.coefficient == 1 && term.factors.size() == 1 &&
        inner.kind == Size::Kind::FloorDivide && inner.right.is_literal() &&
        std::max(inner.right.value(), divisor) <= kMaxMergedDivisor) {
      const Size others = remainder - size_of(term.factors[0]);
      return floor_divide(inner.left + others * inner.right, inner.right * divisor);
    }
  }
  return unsimplified_quotient(remainder, divisor);
}

}  // namespace

Division divide_terms(const Size& dividend, const Size& divisor) {
  if (divisor.is_literal()) {
    std::vector<Monomial> whole;
    for (const Monomial& term : dividend.terms()) {
      if (std::optional<Monomial> part = divide_term(term, {divisor.value(), {}})) {
        whole.push_back(std::move(*part));
      }
    }
    const std::int64_t constant = checked_floor_divide(dividend.constant(), divisor.value());
    const Size quotient = whole.empty() ? constant : Size::sum(std::move(whole), constant);
    return {quotient, dividend - quotient * divisor};
  }
  Division division{0, dividend};
  for (int step = 0; step < kMaxDivisionSteps; ++step) {
    std::optional<Monomial> part;
    for (const Monomial& term : division.remainder.terms()) {
      part = part ? part : divide_term(term, divisor.terms()[0]);
    }
    if (!part) {
      break;
    }
    const Size quotient = Size::sum({*part}, 0);
    division = {division.quotient + quotient, division.remainder - quotient * divisor};
  }
  return division;
}

std::optional<Size> exact_quotient(const Size& dividend, const Size& divisor) {
  if (dividend == divisor) {
    return 1;
  }
  const Division division = divide_terms(dividend, divisor);
  return division.remainder == 0 ? std::optional(division.quotient) : std::nullopt;
}

Size common_factor(const Size& left, const Size& right) {
  if (left.is_literal() && right.is_literal()) {
    return gcd(left.value(), right.value());
  }
  if (left == 0 || right == 0) {
    return common_factor(left + right, left + right);
  }
  const Monomial first = content_of(left);
  const Monomial second = content_of(right);
  const Monomial content = common_term(first, second);
  const Size a = divide_terms(left, Size::sum({first}, 0)).quotient;
  const Size b = divide_terms(right, Size::sum({second}, 0)).quotient;
  Size common = Size::sum({content}, 0);
  if (is_multiple(a, b)) {
    common = common * b;
  } else if (is_multiple(b, a)) {
    common = common * a;
  }
  for (const Size& candidate : {common, common * -1}) {
    if (surely_at_most(1, candidate) && is_multiple(left, candidate) &&
        is_multiple(right, candidate)) {
      return candidate;
    }
  }
  return content.coefficient;
}

Size floor_divide(const Size& left, const Size& right) {
  if (left.is_literal() && right.is_literal()) {
    return checked_floor_divide(left.value(), right.value());
  }
  if (right == 0) {
    // It fails in a call that reaches it.
    return size_of({Size::Kind::FloorDivide, 0, left, right});
  }
  if (right.is_literal() && right.value() < 0) {
    return floor_divide(left * -1, right * -1);
  }
  const auto [quotient, remainder] = divide_terms(left, right);
  if (right.is_literal()) {
    return remainder.is_literal() ? quotient
                                  : quotient + floor_of_remainder(remainder, right.value());
  }
  if (remainder == 0 || (surely_at_most(0, remainder) && surely_less(remainder, right))) {
    return quotient;
  }
  if (surely_less(remainder, 0) && surely_at_most(0, remainder + right)) {
    return quotient - 1;
  }
  return quotient + unsimplified_quotient(remainder, right);
}

}  // namespace envoi::ir
