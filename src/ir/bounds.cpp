#include "ir/bounds.h"

#include <algorithm>
#include <cmath>

#include "ir/division.h"
#include "ir/polynomial.h"

namespace envoi::ir {
namespace {

using Kind = Size::Kind;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// Below this, sums and products of integers are exact.
constexpr double kExact = 0x1p52;
/// These bound the time of a proof. Sizes of real models stay far below them.
constexpr int kMaxRelaxations = 6;
constexpr std::int64_t kMaxLeavesOfProof = 128;
constexpr std::size_t kMaxShiftedDegree = 8;

/// A dynamic size is mostly that of a batch, a text or a picture, and is slow where it is large.
constexpr double kEstimatedSymbol = 1024;
constexpr double kMaxEstimate = 0x1p48;

Interval outwards(double low, double high) {
  return {low < -kExact ? -kInfinity : std::min(low, kExact),
          high > kExact ? kInfinity : std::max(high, -kExact)};
}

Interval point(std::int64_t number) {
  return outwards(static_cast<double>(number), static_cast<double>(number));
}

Interval range_of_terms(const Size& size) {
  Interval total = point(size.constant());
  for (const Monomial& term : size.terms()) {
    Interval product = point(term.coefficient);
    for (const FactorPtr& factor : term.factors) {
      product = product * factor->range;
    }
    total = total + product;
  }
  return total;
}

/// Writes each factor as its bound plus or minus a distance. Terms then cancel, as in a b - a for
/// positive a and b, which intervals alone cannot see.
Interval range_of_shifted_terms(const Size& size) {
  struct Shifted {
    std::vector<FactorPtr> distances;
    Interval coefficient;
  };
  std::vector<Shifted> terms = {{{}, point(size.constant())}};
  for (const Monomial& term : size.terms()) {
    if (term.factors.size() > kMaxShiftedDegree) {
      return {};
    }
    for (unsigned chosen = 0; chosen < 1U << term.factors.size(); ++chosen) {
      Shifted part{{}, point(term.coefficient)};
      for (std::size_t position = 0; position < term.factors.size(); ++position) {
        const Interval& range = term.factors[position]->range;
        const bool rises = range.low != -kInfinity;
        double number = rises ? range.low : range.high;
        if (number == kInfinity) {
          return {};
        }
        if ((chosen >> position & 1U) != 0) {
          part.distances.push_back(term.factors[position]);
          number = rises ? 1 : -1;
        }
        part.coefficient = part.coefficient * Interval{number, number};
      }
      const auto like = std::ranges::find_if(terms, [&](const Shifted& other) {
        return std::ranges::equal(other.distances, part.distances, is_same);
      });
      if (like == terms.end()) {
        terms.push_back(std::move(part));
      } else {
        like->coefficient = like->coefficient + part.coefficient;
      }
    }
  }
  Interval total{0, 0};
  for (Shifted& term : terms) {
    for (const FactorPtr& factor : term.distances) {
      term.coefficient = term.coefficient * outwards(0, factor->range.high - factor->range.low);
    }
    total = total + term.coefficient;
  }
  return total;
}

bool is_nonnegative(const Size& size, int relaxations);

/// Proves it for scale * factor + rest, with the factor replaced by what bounds it. `scale` is
/// never negative if `rises`, and else never positive.
bool is_nonnegative_without(const Factor& factor, const Division& parts, bool rises,
                            int relaxations) {
  const auto& [scale, rest] = parts;
  if (factor.kind == Kind::FloorDivide) {
    const Size slack = factor.right - 1;
    const Size scaled_bound = rises ? factor.left - slack : factor.left;
    // An integer above -1 is not negative.
    return is_nonnegative(scale * scaled_bound + rest * factor.right + slack, relaxations);
  }
  const bool needs_both = rises == (factor.kind == Kind::Minimum);
  const bool holds_for_left = is_nonnegative(scale * factor.left + rest, relaxations);
  return holds_for_left == needs_both ? is_nonnegative(scale * factor.right + rest, relaxations)
                                      : holds_for_left;
}

bool can_relax(const Factor& factor) {
  if (factor.kind == Kind::FloorDivide) {
    return factor.right.is_literal() && factor.right.value() > 0;
  }
  return factor.kind == Kind::Minimum || factor.kind == Kind::Maximum;
}

bool is_nonnegative(const Size& size, int relaxations) {
  if (range_of_terms(size).low >= 0) {
    return true;
  }
  const Interval range = range_of(size);
  if (range.low >= 0 || range.high < 0 || relaxations == 0 || size.leaves() > kMaxLeavesOfProof) {
    return range.low >= 0;
  }
  for (const Monomial& term : size.terms()) {
    for (const FactorPtr& factor : term.factors) {
      if (!can_relax(*factor)) {
        continue;
      }
      const Division parts = divide_terms(size, size_of(factor));
      if (const Interval scale = range_of(parts.quotient); scale.low >= 0 || scale.high <= 0) {
        return is_nonnegative_without(*factor, parts, scale.low >= 0, relaxations - 1);
      }
    }
  }
  return false;
}

bool exceeds_by(const Size& larger, const Size& smaller, std::int64_t margin) {
  const Interval above = range_of_terms(larger);
  const Interval below = range_of_terms(smaller);
  if (above.low >= below.high + static_cast<double>(margin)) {
    return true;
  }
  try {
    return is_nonnegative(larger - smaller - margin, kMaxRelaxations);
  } catch (const SizeOverflow&) {
    // The proof overflowed, though neither size does.
    return false;
  }
}

double estimate_widely(const Size& size);

double estimate_widely(const Factor& factor) {
  if (factor.kind == Kind::Symbol) {
    const double large = factor.range.high < 0 ? -kEstimatedSymbol : kEstimatedSymbol;
    return std::clamp(large, factor.range.low, factor.range.high);
  }
  const double left = estimate_widely(factor.left);
  const double right = estimate_widely(factor.right);
  switch (factor.kind) {
    case Kind::Multiply:
      return left * right;
    case Kind::FloorDivide:
      return right == 0 ? 0 : std::floor(left / right);
    case Kind::Minimum:
      return std::min(left, right);
    default:
      return std::max(left, right);
  }
}

double estimate_widely(const Size& size) {
  const auto limited = [](double number) { return std::clamp(number, -0x1p200, 0x1p200); };
  auto total = static_cast<double>(size.constant());
  for (const Monomial& term : size.terms()) {
    auto product = static_cast<double>(term.coefficient);
    for (const FactorPtr& factor : term.factors) {
      product = limited(product * estimate_widely(*factor));
    }
    total += product;
  }
  return limited(total);
}

}  // namespace

Interval operator+(const Interval& left, const Interval& right) {
  return outwards(left.low + right.low, left.high + right.high);
}

Interval operator*(const Interval& left, const Interval& right) {
  const auto times = [](double a, double b) { return a == 0 || b == 0 ? 0 : a * b; };
  const auto [low, high] = std::minmax({times(left.low, right.low), times(left.low, right.high),
                                        times(left.high, right.low), times(left.high, right.high)});
  return outwards(low, high);
}

Interval range_of(const Size& size) {
  const Interval plain = range_of_terms(size);
  if (size.terms().size() < 2 || size.terms()[0].factors.size() < 2 ||
      size.leaves() > kMaxLeavesOfProof) {
    return plain;
  }
  const Interval shifted = range_of_shifted_terms(size);
  return {std::max(plain.low, shifted.low), std::min(plain.high, shifted.high)};
}

bool surely_at_most(const Size& left, const Size& right) {
  if (left.is_literal() && right.is_literal()) {
    return left.constant() <= right.constant();
  }
  return left == right || exceeds_by(right, left, 0);
}

bool surely_less(const Size& left, const Size& right) {
  if (left.is_literal() && right.is_literal()) {
    return left.constant() < right.constant();
  }
  return exceeds_by(right, left, 1);
}

std::int64_t estimate(const Size& size) {
  if (size.is_literal()) {
    return size.constant();
  }
  return static_cast<std::int64_t>(std::clamp(estimate_widely(size), -kMaxEstimate, kMaxEstimate));
}

}  // namespace envoi::ir
