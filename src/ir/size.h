#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <utility>
#include <vector>

#include "ir/text.h"

namespace envoi::ir {

/// The position of a symbol in its method's list.
using SymbolId = std::uint32_t;

/// The value of each symbol, where it is known yet.
using Bindings = std::vector<std::optional<std::int64_t>>;

struct Monomial;
struct Polynomial;

/// An integer that is a literal, or an expression of symbols that are known at run time.
///
/// It is held as a polynomial in a canonical form, whose variables are symbols and the quotients,
/// minima and maxima that do not simplify. Overflow throws SizeOverflow.
class Size {
 public:
  enum class Kind : std::uint8_t { Literal, Symbol, Add, Multiply, FloorDivide, Minimum, Maximum };

  constexpr Size(std::int64_t literal = 0) : constant_(literal) {}  // NOLINT(*-explicit-*)
  static Size symbol(SymbolId id);
  /// Expressions of it are simplified on the promise that it lies within these bounds.
  static Size bounded_symbol(SymbolId id, std::int64_t low, std::int64_t high);
  /// `kind` is one of the binary kinds.
  static Size combine(Kind kind, const Size& left, const Size& right);
  /// The terms may come in any order, and repeat.
  static Size sum(std::vector<Monomial> terms, std::int64_t constant);

  [[nodiscard]] bool is_literal() const { return polynomial_ == nullptr; }
  /// Throws NotLiteral unless this is a literal.
  [[nodiscard]] std::int64_t value() const;
  [[nodiscard]] std::int64_t constant() const { return constant_; }
  /// Without the constant.
  [[nodiscard]] std::span<const Monomial> terms() const;

  /// The size as a tree of binary operations, which is how a file stores it.
  [[nodiscard]] Kind kind() const;
  [[nodiscard]] std::pair<Size, Size> operands() const;
  [[nodiscard]] SymbolId symbol_id() const;

  /// Throws GraphError if a symbol has no value.
  [[nodiscard]] std::int64_t evaluate(const Bindings& bindings) const;
  /// Appends the symbols that `symbols` does not hold yet.
  void collect_symbols(std::vector<SymbolId>& symbols) const;
  [[nodiscard]] std::uint64_t hash() const;
  /// How many symbols and literals it takes to write.
  [[nodiscard]] std::int64_t leaves() const;

  /// The same expression. Different expressions may still have equal values.
  bool operator==(const Size& other) const;

 private:
  std::int64_t constant_;
  std::shared_ptr<const Polynomial> polynomial_;
};

struct SizeHash {
  std::size_t operator()(const Size& size) const { return size.hash(); }
};

class [[gnu::visibility("default")]] SizeOverflow : public GraphError {
 public:
  using GraphError::GraphError;
};

/// A number was needed, and `size` is an expression. A planner then fixes its symbols.
class [[gnu::visibility("default")]] NotLiteral : public GraphError {
 public:
  explicit NotLiteral(const Size& needed);

  std::vector<SymbolId> symbols;
};

Size operator+(const Size& left, const Size& right);
Size operator-(const Size& left, const Size& right);
Size operator*(const Size& left, const Size& right);
Size floor_divide(const Size& left, const Size& right);
/// Has the sign of `right`, as in Python.
Size modulo(const Size& left, const Size& right);
Size minimum(const Size& left, const Size& right);
Size maximum(const Size& left, const Size& right);

/// Replaces each symbol by what `replacement` gives for it, and simplifies again.
Size substitute(const Size& size, const std::function<Size(const Size& symbol)>& replacement);

/// These are false only where the sizes are literals that say so.
bool may_equal(const Size& left, const Size& right);
bool may_be_at_most(const Size& left, const Size& right);

/// The symbol s of a size a * s + b, whose value an actual size gives away.
std::optional<SymbolId> solvable_symbol(const Size& size);
/// The value of that symbol for which `size` comes nearest to `actual` without passing it.
std::int64_t solve(const Size& size, std::int64_t actual);

std::ostream& operator<<(std::ostream& stream, const Size& size);

using Shape = std::vector<Size>;
/// Sizes, strides or axes that are plain numbers.
using Dims = std::vector<std::int64_t>;

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

Size product(std::span<const Size> sizes);
std::int64_t product(std::span<const std::int64_t> dims);
bool is_literal(const Shape& shape);
/// Throws NotLiteral unless every size is a literal.
Dims to_dims(const Shape& shape);
Dims evaluate(const Shape& shape, const Bindings& bindings);
Shape to_shape(std::span<const std::int64_t> dims);
Shape row_major_strides(const Shape& shape);
Dims row_major_strides(std::span<const std::int64_t> dims);

}  // namespace envoi::ir
