#include "ir/size.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <tuple>

#include "ir/hash.h"
#include "ir/polynomial.h"

namespace envoi::ir {
namespace {

using Kind = Size::Kind;

/// Bounds the depth and the time of every walk over an expression, whose parts may be shared.
constexpr std::int64_t kMaxLeaves = 4096;
/// A product of sums that would be longer than this when multiplied out stays as it is.
constexpr std::int64_t kMaxExpandedLeaves = 256;

std::int64_t compute(Kind kind, std::int64_t left, std::int64_t right) {
  switch (kind) {
    case Kind::Multiply:
      return checked_multiply(left, right);
    case Kind::FloorDivide:
      return checked_floor_divide(left, right);
    case Kind::Minimum:
      return std::min(left, right);
    default:
      return std::max(left, right);
  }
}

std::int64_t value_of(const Factor& factor, const Bindings& bindings) {
  if (factor.kind != Kind::Symbol) {
    return compute(factor.kind, factor.left.evaluate(bindings), factor.right.evaluate(bindings));
  }
  const auto bound = factor.id < bindings.size() ? bindings[factor.id] : std::nullopt;
  if (!bound) {
    throw GraphError(text("the symbol s", factor.id, " has no value"));
  }
  return *bound;
}

bool leads(const Monomial& left, const Monomial& right) {
  if (left.factors.size() != right.factors.size()) {
    return left.factors.size() > right.factors.size();
  }
  return std::ranges::lexicographical_compare(left.factors, right.factors, comes_before);
}

bool are_alike(const Monomial& left, const Monomial& right) {
  return std::ranges::equal(left.factors, right.factors, is_same);
}

/// The terms, with the constant as the last.
std::vector<Monomial> all_terms(const Size& size) {
  std::vector<Monomial> terms(size.terms().begin(), size.terms().end());
  if (size.constant() != 0) {
    terms.push_back({size.constant(), {}});
  }
  return terms;
}

Size extreme(Kind kind, const Size& left, const Size& right) {
  const bool is_minimum = kind == Kind::Minimum;
  if (surely_at_most(left, right)) {
    return is_minimum ? left : right;
  }
  if (surely_at_most(right, left)) {
    return is_minimum ? right : left;
  }
  const Interval a = range_of(left);
  const Interval b = range_of(right);
  const Interval range = is_minimum ? Interval{std::min(a.low, b.low), std::min(a.high, b.high)}
                                    : Interval{std::max(a.low, b.low), std::max(a.high, b.high)};
  const bool swaps = left.is_literal() || (!right.is_literal() && right.hash() < left.hash());
  return size_of({kind, 0, swaps ? right : left, swaps ? left : right, range});
}

}  // namespace

std::int64_t checked_add(std::int64_t left, std::int64_t right) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum)) {
    throw SizeOverflow("a size overflows 64 bits");
  }
  return sum;
}

std::int64_t checked_multiply(std::int64_t left, std::int64_t right) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) {
    throw SizeOverflow("a size overflows 64 bits");
  }
  return product;
}

std::int64_t checked_floor_divide(std::int64_t left, std::int64_t right) {
  require(right != 0, "a size is divided by zero");
  if (right == -1) {
    return checked_multiply(left, -1);
  }
  const bool was_rounded_up = left % right != 0 && (left < 0) != (right < 0);
  return left / right - (was_rounded_up ? 1 : 0);
}

bool comes_before(const FactorPtr& left, const FactorPtr& right) {
  return std::tie(left->kind, left->id, left->hash) < std::tie(right->kind, right->id, right->hash);
}

bool is_same(const FactorPtr& left, const FactorPtr& right) {
  return left == right ||
         (left->hash == right->hash && left->kind == right->kind && left->id == right->id &&
          left->left == right->left && left->right == right->right && left->range == right->range);
}

Size size_of(Factor factor) {
  if (factor.range.low == factor.range.high) {
    return static_cast<std::int64_t>(factor.range.low);
  }
  factor.hash = hash_mix(static_cast<std::uint64_t>(factor.kind), factor.id);
  factor.hash = hash_mix(hash_mix(factor.hash, factor.left.hash()), factor.right.hash());
  return size_of(std::make_shared<const Factor>(std::move(factor)));
}

Size size_of(const FactorPtr& factor) {
  return Size::sum({{1, {factor}}}, 0);
}

NotLiteral::NotLiteral(const Size& needed)
    : GraphError(text("the size ", needed, " must be known when the model is exported")) {
  needed.collect_symbols(symbols);
}

Size Size::symbol(SymbolId id) {
  return size_of({.id = id});
}

Size Size::bounded_symbol(SymbolId id, std::int64_t low, std::int64_t high) {
  return size_of({.id = id, .range = {range_of(low).low, range_of(high).high}});
}

Size Size::combine(Kind kind, const Size& left, const Size& right) {
  switch (kind) {
    case Kind::Add:
      return left + right;
    case Kind::Multiply:
      return left * right;
    case Kind::FloorDivide:
      return floor_divide(left, right);
    case Kind::Minimum:
      return minimum(left, right);
    case Kind::Maximum:
      return maximum(left, right);
    default:
      throw GraphError("not an operation on two sizes");
  }
}

Size Size::sum(std::vector<Monomial> terms, std::int64_t constant) {
  std::ranges::sort(terms, leads);
  Polynomial polynomial;
  for (Monomial& term : terms) {
    if (term.factors.empty()) {
      constant = checked_add(constant, term.coefficient);
    } else if (!polynomial.terms.empty() && are_alike(polynomial.terms.back(), term)) {
      std::int64_t& coefficient = polynomial.terms.back().coefficient;
      coefficient = checked_add(coefficient, term.coefficient);
    } else {
      polynomial.terms.push_back(std::move(term));
    }
  }
  std::erase_if(polynomial.terms, [](const Monomial& term) { return term.coefficient == 0; });
  for (const Monomial& term : polynomial.terms) {
    polynomial.hash = hash_mix(polynomial.hash, term.coefficient);
    for (const FactorPtr& factor : term.factors) {
      polynomial.hash = hash_mix(polynomial.hash, factor->hash);
      const bool is_symbol = factor->kind == Kind::Symbol;
      polynomial.leaves += is_symbol ? 1 : factor->left.leaves() + factor->right.leaves();
    }
  }
  if (polynomial.leaves > kMaxLeaves) {
    throw SizeOverflow(text("a size has more than ", kMaxLeaves, " terms"));
  }
  Size size(constant);
  if (!polynomial.terms.empty()) {
    size.polynomial_ = std::make_shared<const Polynomial>(std::move(polynomial));
  }
  return size;
}

std::int64_t Size::value() const {
  if (!is_literal()) {
    throw NotLiteral(*this);
  }
  return constant_;
}

std::span<const Monomial> Size::terms() const {
  return is_literal() ? std::span<const Monomial>() : polynomial_->terms;
}

Kind Size::kind() const {
  if (is_literal()) {
    return Kind::Literal;
  }
  if (constant_ != 0 || terms().size() > 1) {
    return Kind::Add;
  }
  const Monomial& term = terms()[0];
  return term.coefficient != 1 || term.factors.size() > 1 ? Kind::Multiply : term.factors[0]->kind;
}

std::pair<Size, Size> Size::operands() const {
  std::vector<Monomial> terms = all_terms(*this);
  Monomial last = std::move(terms.back());
  terms.pop_back();
  if (!terms.empty()) {
    return {sum(std::move(terms), 0), sum({last}, 0)};
  }
  if (last.coefficient != 1) {
    return {sum({{1, last.factors}}, 0), last.coefficient};
  }
  const FactorPtr factor = last.factors.back();
  last.factors.pop_back();
  return last.factors.empty() ? std::pair(factor->left, factor->right)
                              : std::pair(sum({last}, 0), size_of(factor));
}

SymbolId Size::symbol_id() const {
  return terms()[0].factors[0]->id;
}

std::int64_t Size::leaves() const {
  return is_literal() ? 1 : polynomial_->leaves;
}

std::uint64_t Size::hash() const {
  return hash_mix(is_literal() ? 0 : polynomial_->hash, constant_);
}

std::int64_t Size::evaluate(const Bindings& bindings) const {
  std::int64_t total = constant_;
  for (const Monomial& term : terms()) {
    std::int64_t product = term.coefficient;
    for (const FactorPtr& factor : term.factors) {
      product = checked_multiply(product, value_of(*factor, bindings));
    }
    total = checked_add(total, product);
  }
  return total;
}

void Size::collect_symbols(std::vector<SymbolId>& symbols) const {
  for (const Monomial& term : terms()) {
    for (const FactorPtr& factor : term.factors) {
      if (factor->kind != Kind::Symbol) {
        factor->left.collect_symbols(symbols);
        factor->right.collect_symbols(symbols);
      } else if (std::ranges::find(symbols, factor->id) == symbols.end()) {
        symbols.push_back(factor->id);
      }
    }
  }
}

bool Size::operator==(const Size& other) const {
  if (constant_ != other.constant_ || polynomial_ == other.polynomial_) {
    return constant_ == other.constant_;
  }
  const auto are_equal = [](const Monomial& left, const Monomial& right) {
    return left.coefficient == right.coefficient && are_alike(left, right);
  };
  return hash() == other.hash() && std::ranges::equal(terms(), other.terms(), are_equal);
}

Size operator+(const Size& left, const Size& right) {
  if (left.is_literal() && right.is_literal()) {
    return checked_add(left.constant(), right.constant());
  }
  if (left == 0 || right == 0) {
    return left == 0 ? right : left;
  }
  std::vector<Monomial> terms = all_terms(left);
  terms.insert(terms.end(), right.terms().begin(), right.terms().end());
  return Size::sum(std::move(terms), right.constant());
}

Size operator-(const Size& left, const Size& right) {
  return left == right ? 0 : left + right * -1;
}

Size operator*(const Size& left, const Size& right) {
  if (left.is_literal() && right.is_literal()) {
    return checked_multiply(left.constant(), right.constant());
  }
  if (left == 1 || right == 1) {
    return left == 1 ? right : left;
  }
  const std::vector<Monomial> firsts = all_terms(left);
  const std::vector<Monomial> seconds = all_terms(right);
  const std::int64_t leaves =
      left.leaves() * std::ssize(seconds) + right.leaves() * std::ssize(firsts);
  if (leaves > kMaxExpandedLeaves && !left.is_literal() && !right.is_literal()) {
    const bool swaps = right.hash() < left.hash();
    return size_of({Kind::Multiply, 0, swaps ? right : left, swaps ? left : right,
                    range_of(left) * range_of(right)});
  }
  std::vector<Monomial> terms;
  for (const Monomial& first : firsts) {
    for (const Monomial& second : seconds) {
      terms.push_back({checked_multiply(first.coefficient, second.coefficient), {}});
      std::ranges::merge(first.factors, second.factors, std::back_inserter(terms.back().factors),
                         comes_before);
    }
  }
  return Size::sum(std::move(terms), 0);
}

Size modulo(const Size& left, const Size& right) {
  return left - floor_divide(left, right) * right;
}

Size minimum(const Size& left, const Size& right) {
  return extreme(Kind::Minimum, left, right);
}

Size maximum(const Size& left, const Size& right) {
  return extreme(Kind::Maximum, left, right);
}

Size substitute(const Size& size, const std::function<Size(const Size&)>& replacement) {
  Size total = size.constant();
  for (const Monomial& term : size.terms()) {
    Size product = term.coefficient;
    for (const FactorPtr& factor : term.factors) {
      product = product * (factor->kind == Kind::Symbol
                               ? replacement(size_of(factor))
                               : Size::combine(factor->kind, substitute(factor->left, replacement),
                                               substitute(factor->right, replacement)));
    }
    total = total + product;
  }
  return total;
}

bool may_equal(const Size& left, const Size& right) {
  return !left.is_literal() || !right.is_literal() || left == right;
}

bool may_be_at_most(const Size& left, const Size& right) {
  return !left.is_literal() || !right.is_literal() || left.value() <= right.value();
}

std::optional<SymbolId> solvable_symbol(const Size& size) {
  const std::span<const Monomial> terms = size.terms();
  const bool is_linear = terms.size() == 1 && terms[0].factors.size() == 1 &&
                         terms[0].factors[0]->kind == Kind::Symbol;
  return is_linear ? std::optional(size.symbol_id()) : std::nullopt;
}

std::int64_t solve(const Size& size, std::int64_t actual) {
  return floor_divide(Size(actual) - size.constant(), size.terms()[0].coefficient).value();
}

std::ostream& operator<<(std::ostream& stream, const Size& size) {
  const Kind kind = size.kind();
  if (kind == Kind::Literal || kind == Kind::Symbol) {
    return kind == Kind::Literal ? stream << size.value() : stream << 's' << size.symbol_id();
  }
  const auto [left, right] = size.operands();
  if (kind == Kind::Minimum || kind == Kind::Maximum) {
    return stream << (kind == Kind::Minimum ? "min(" : "max(") << left << ", " << right << ')';
  }
  const char* sign = kind == Kind::Multiply ? " * " : " // ";
  return stream << '(' << left << (kind == Kind::Add ? " + " : sign) << right << ')';
}

}  // namespace envoi::ir
