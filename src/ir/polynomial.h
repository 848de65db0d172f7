#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ir/bounds.h"
#include "ir/size.h"

/// What a Size is made of. Only the arithmetic on sizes needs this.
namespace envoi::ir {

/// A variable of a polynomial: a symbol, or an operation on two sizes that does not simplify.
struct Factor {
  Size::Kind kind = Size::Kind::Symbol;
  SymbolId id = 0;
  Size left = 0;
  Size right = 0;
  Interval range = {};
  std::uint64_t hash = 0;
};

using FactorPtr = std::shared_ptr<const Factor>;

struct Monomial {
  std::int64_t coefficient = 1;
  /// Sorted. A power repeats its factor.
  std::vector<FactorPtr> factors;
};

struct Polynomial {
  /// In graded lexicographic order, the leading term first.
  std::vector<Monomial> terms;
  std::uint64_t hash = 0;
  std::int64_t leaves = 0;
};

bool comes_before(const FactorPtr& left, const FactorPtr& right);
bool is_same(const FactorPtr& left, const FactorPtr& right);

/// Sets the factor's hash. One whose range holds a single value is that literal.
Size size_of(Factor factor);
Size size_of(const FactorPtr& factor);

/// These throw GraphError on overflow, or division by zero.
std::int64_t checked_add(std::int64_t left, std::int64_t right);
std::int64_t checked_multiply(std::int64_t left, std::int64_t right);
std::int64_t checked_floor_divide(std::int64_t left, std::int64_t right);

}  // namespace envoi::ir
