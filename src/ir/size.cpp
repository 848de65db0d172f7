#include "ir/size.h"

#include <algorithm>

#include "ir/hash.h"
#include "ir/text.h"

namespace envoi::ir {
namespace {

/// Bounds the depth and the time of every walk over an expression, whose parts may be shared.
constexpr std::int64_t kMaxTerms = 4096;

std::int64_t compute(Size::Kind kind, std::int64_t left, std::int64_t right) {
  std::int64_t result = 0;
  switch (kind) {
    case Size::Kind::Add:
      require(!__builtin_add_overflow(left, right, &result), "a size overflows 64 bits");
      return result;
    case Size::Kind::Multiply:
      require(!__builtin_mul_overflow(left, right, &result), "a size overflows 64 bits");
      return result;
    case Size::Kind::FloorDivide:
      require(right != 0, "a size is divided by zero");
      if (right == -1) {
        return compute(Size::Kind::Multiply, left, -1);
      }
      result = left / right;
      return left % right != 0 && (left < 0) != (right < 0) ? result - 1 : result;
    case Size::Kind::Minimum:
      return std::min(left, right);
    case Size::Kind::Maximum:
      return std::max(left, right);
    default:
      throw GraphError("not an operation on two sizes");
  }
}

}  // namespace

struct Size::Expression {
  Kind kind;
  Size left;
  Size right;
  std::uint64_t hash;
  std::int64_t term_count;
};

Size Size::symbol(SymbolId id) {
  Size size(id);
  size.expression_ =
      std::make_shared<Expression>(Expression{Kind::Symbol, 0, 0, hash_mix(1, id), 1});
  return size;
}

Size Size::combine(Kind kind, const Size& left, const Size& right) {
  require(kind >= Kind::Add && kind <= Kind::Maximum, "not an operation on two sizes");
  if (left.is_literal() && right.is_literal()) {
    return compute(kind, left.number_, right.number_);
  }
  if (left.is_literal() && kind != Kind::FloorDivide) {
    return combine(kind, right, left);
  }
  if (right.is_literal()) {
    const bool scales = kind == Kind::Multiply || kind == Kind::FloorDivide;
    if ((kind == Kind::Add && right == 0) || (scales && right == 1)) {
      return left;
    }
    if (kind == Kind::Multiply && right == 0) {
      return 0;
    }
    if (kind != Kind::FloorDivide && left.kind() == kind && left.right().is_literal()) {
      return combine(kind, left.left(), combine(kind, left.right(), right));
    }
  }
  if (kind >= Kind::Minimum && left == right) {
    return left;
  }
  const std::int64_t terms = left.term_count() + right.term_count();
  require(terms <= kMaxTerms, "a size has more than ", kMaxTerms, " terms");
  const auto hash = hash_mix(hash_mix(static_cast<int>(kind), left.hash()), right.hash());
  Size size;
  size.expression_ = std::make_shared<Expression>(Expression{kind, left, right, hash, terms});
  return size;
}

Size::Kind Size::kind() const {
  return is_literal() ? Kind::Literal : expression_->kind;
}

std::int64_t Size::value() const {
  require(is_literal(), "the size ", *this, " must be known when the model is exported");
  return number_;
}

SymbolId Size::symbol_id() const {
  return static_cast<SymbolId>(number_);
}

const Size& Size::left() const {
  return expression_->left;
}

const Size& Size::right() const {
  return expression_->right;
}

std::int64_t Size::term_count() const {
  return is_literal() ? 1 : expression_->term_count;
}

std::uint64_t Size::hash() const {
  return is_literal() ? hash_mix(0, number_) : expression_->hash;
}

std::int64_t Size::evaluate(const Bindings& bindings) const {
  if (is_literal()) {
    return number_;
  }
  if (kind() != Kind::Symbol) {
    return compute(kind(), left().evaluate(bindings), right().evaluate(bindings));
  }
  const auto bound = symbol_id() < bindings.size() ? bindings[symbol_id()] : std::nullopt;
  if (!bound) {
    throw GraphError(text("the symbol ", *this, " has no value"));
  }
  return *bound;
}

void Size::collect_symbols(std::vector<SymbolId>& symbols) const {
  if (is_literal()) {
    return;
  }
  if (kind() != Kind::Symbol) {
    left().collect_symbols(symbols);
    right().collect_symbols(symbols);
  } else if (std::ranges::find(symbols, symbol_id()) == symbols.end()) {
    symbols.push_back(symbol_id());
  }
}

bool Size::operator==(const Size& other) const {
  if (expression_ == other.expression_ || kind() == Kind::Symbol) {
    return kind() == other.kind() && number_ == other.number_;
  }
  return hash() == other.hash() && kind() == other.kind() && left() == other.left() &&
         right() == other.right();
}

Size operator+(const Size& left, const Size& right) {
  return Size::combine(Size::Kind::Add, left, right);
}

Size operator-(const Size& left, const Size& right) {
  return left == right ? 0 : left + right * -1;
}

Size operator*(const Size& left, const Size& right) {
  return Size::combine(Size::Kind::Multiply, left, right);
}

Size floor_divide(const Size& left, const Size& right) {
  return Size::combine(Size::Kind::FloorDivide, left, right);
}

Size modulo(const Size& left, const Size& right) {
  return left - floor_divide(left, right) * right;
}

Size minimum(const Size& left, const Size& right) {
  return Size::combine(Size::Kind::Minimum, left, right);
}

Size maximum(const Size& left, const Size& right) {
  return Size::combine(Size::Kind::Maximum, left, right);
}

bool may_equal(const Size& left, const Size& right) {
  return !left.is_literal() || !right.is_literal() || left == right;
}

bool may_be_at_most(const Size& left, const Size& right) {
  return !left.is_literal() || !right.is_literal() || left.value() <= right.value();
}

std::optional<SymbolId> solvable_symbol(const Size& size) {
  if (size.kind() == Size::Kind::Symbol) {
    return size.symbol_id();
  }
  const bool is_linear = size.kind() == Size::Kind::Add || size.kind() == Size::Kind::Multiply;
  return is_linear && size.right().is_literal() ? solvable_symbol(size.left()) : std::nullopt;
}

std::int64_t solve(const Size& size, std::int64_t actual) {
  if (size.kind() == Size::Kind::Symbol) {
    return actual;
  }
  const bool adds = size.kind() == Size::Kind::Add;
  const Size undone = adds ? actual - size.right() : floor_divide(actual, size.right());
  return solve(size.left(), undone.value());
}

std::ostream& operator<<(std::ostream& stream, const Size& size) {
  switch (size.kind()) {
    case Size::Kind::Literal:
      return stream << size.value();
    case Size::Kind::Symbol:
      return stream << 's' << size.symbol_id();
    case Size::Kind::Add:
      return stream << '(' << size.left() << " + " << size.right() << ')';
    case Size::Kind::Multiply:
      return stream << '(' << size.left() << " * " << size.right() << ')';
    case Size::Kind::FloorDivide:
      return stream << '(' << size.left() << " // " << size.right() << ')';
    case Size::Kind::Minimum:
      return stream << "min(" << size.left() << ", " << size.right() << ')';
    case Size::Kind::Maximum:
      return stream << "max(" << size.left() << ", " << size.right() << ')';
  }
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    stream << (axis == 0 ? "" : ", ") << shape[axis];
  }
  return stream << ']';
}

Size product(std::span<const Size> sizes) {
  Size result = 1;
  for (const Size& size : sizes) {
    result = result * size;
  }
  return result;
}

std::int64_t product(std::span<const std::int64_t> dims) {
  std::int64_t result = 1;
  for (const std::int64_t size : dims) {
    result = compute(Size::Kind::Multiply, result, size);
  }
  return result;
}

bool is_literal(const Shape& shape) {
  return std::ranges::all_of(shape, &Size::is_literal);
}

Dims to_dims(const Shape& shape) {
  Dims dims(shape.size());
  std::ranges::transform(shape, dims.begin(), &Size::value);
  return dims;
}

Shape to_shape(std::span<const std::int64_t> dims) {
  return {dims.begin(), dims.end()};
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

Dims row_major_strides(std::span<const std::int64_t> dims) {
  Dims strides(dims.size(), 1);
  for (std::size_t axis = dims.size(); axis > 1; --axis) {
    strides[axis - 2] = compute(Size::Kind::Multiply, strides[axis - 1], dims[axis - 1]);
  }
  return strides;
}

}  // namespace envoi::ir
