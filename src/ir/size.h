#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <ostream>
#include <span>
#include <vector>

namespace envoi::ir {

/// The position of a symbol in its method's list.
using SymbolId = std::uint32_t;

/// The value of each symbol, where it is known yet.
using Bindings = std::vector<std::optional<std::int64_t>>;

/// An integer that is a literal, or an expression of symbols that are known at run time.
///
/// Expressions are barely simplified. A shape rule that cannot be decided from them passes, and is
/// checked when the graph is specialized and every size is a literal. Overflow is a GraphError.
class Size {
 public:
  enum class Kind : std::uint8_t { Literal, Symbol, Add, Multiply, FloorDivide, Minimum, Maximum };

  constexpr Size(std::int64_t literal = 0) : number_(literal) {}  // NOLINT(*-explicit-*)
  static Size symbol(SymbolId id);
  /// `kind` is one of the binary kinds.
  static Size combine(Kind kind, const Size& left, const Size& right);

  [[nodiscard]] Kind kind() const;
  [[nodiscard]] bool is_literal() const { return expression_ == nullptr; }
  /// Throws GraphError unless this is a literal.
  [[nodiscard]] std::int64_t value() const;
  [[nodiscard]] SymbolId symbol_id() const;
  [[nodiscard]] const Size& left() const;
  [[nodiscard]] const Size& right() const;

  /// Throws GraphError if a symbol has no value.
  [[nodiscard]] std::int64_t evaluate(const Bindings& bindings) const;
  /// Appends the symbols that `symbols` does not hold yet.
  void collect_symbols(std::vector<SymbolId>& symbols) const;
  [[nodiscard]] std::uint64_t hash() const;

  /// The same expression. Different expressions may still have equal values.
  bool operator==(const Size& other) const;

 private:
  struct Expression;
  [[nodiscard]] std::int64_t term_count() const;

  std::int64_t number_;
  std::shared_ptr<const Expression> expression_;
};

Size operator+(const Size& left, const Size& right);
Size operator-(const Size& left, const Size& right);
Size operator*(const Size& left, const Size& right);
Size floor_divide(const Size& left, const Size& right);
/// Has the sign of `right`, as in Python.
Size modulo(const Size& left, const Size& right);
Size minimum(const Size& left, const Size& right);
Size maximum(const Size& left, const Size& right);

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
/// Throws GraphError unless every size is a literal.
Dims to_dims(const Shape& shape);
Shape to_shape(std::span<const std::int64_t> dims);
Shape row_major_strides(const Shape& shape);
Dims row_major_strides(std::span<const std::int64_t> dims);

}  // namespace envoi::ir
