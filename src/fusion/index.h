#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <type_traits>
#include <vector>

#include "ir/size.h"

/// The arithmetic that views turn into inside a kernel. Its `Number` is ir::Size while a graph is
/// scheduled, and int64 once the sizes of a call are bound.
namespace envoi::fusion {

template <class Number>
struct BasicAtom;

template <class Number>
using BasicAtomPtr = std::shared_ptr<const BasicAtom<Number>>;

template <class Number>
struct BasicTerm {
  Number factor;
  BasicAtomPtr<Number> atom;
};

/// constant + sum(factor * atom), in a canonical order. The functions below simplify it with the
/// ranges of its atoms, so a chain of views that amounts to strides has only Variable atoms.
template <class Number>
class BasicIndex {
 public:
  BasicIndex() = default;
  template <std::convertible_to<Number> Constant>
  BasicIndex(Constant constant) : constant_(std::move(constant)) {}  // NOLINT(*-explicit-*)
  explicit BasicIndex(BasicAtomPtr<Number> atom);

  [[nodiscard]] const Number& constant() const { return constant_; }
  [[nodiscard]] const std::vector<BasicTerm<Number>>& terms() const { return terms_; }
  /// Bounds that hold, though they need not be reached.
  [[nodiscard]] Number min() const;
  [[nodiscard]] Number max() const;
  [[nodiscard]] std::uint64_t hash() const;

  /// Whether every atom is a Variable.
  [[nodiscard]] bool is_affine() const;
  /// How far the index moves when `variable` grows by one. Nothing if that varies, or if the index
  /// holds a Computed atom, whose dependence only its kernel knows.
  [[nodiscard]] std::optional<Number> stride(int variable) const;

  bool operator==(const BasicIndex& other) const;
  friend BasicIndex operator+(const BasicIndex& left, const BasicIndex& right) {
    return left.plus(right);
  }
  friend BasicIndex operator*(const BasicIndex& index, const Number& factor) {
    return index.times(factor);
  }

 private:
  [[nodiscard]] BasicIndex plus(const BasicIndex& other) const;
  [[nodiscard]] BasicIndex times(const Number& factor) const;

  Number constant_ = 0;
  std::vector<BasicTerm<Number>> terms_;
};

enum class AtomKind : std::uint8_t {
  Variable,  ///< Loop variable `id`, from 0 to `max`.
  Digit,     ///< (operand / divisor) % modulus, with no modulus if that is 0. operand >= 0.
  Clamp,     ///< The operand, clamped between `min` and `max`.
  Computed,  ///< The int64 result of instruction `id`, clamped between 0 and `max`.
};

template <class Number>
struct BasicAtom {
  using Kind = AtomKind;

  Kind kind = Kind::Variable;
  int id = 0;
  BasicIndex<Number> operand;
  Number divisor = 1;
  Number modulus = 0;
  Number min = 0;
  Number max = 0;
  std::uint64_t hash = 0;

  bool operator==(const BasicAtom&) const = default;
};

/// A parameter that takes its type from the index beside it.
template <class Number>
using NumberOf = const std::type_identity_t<Number>&;

/// A Variable or Computed atom. One of extent 1 is the constant 0.
template <class Number>
BasicIndex<Number> leaf(AtomKind kind, int id, const Number& extent);

/// `index` is never negative, and the other operand is positive.
template <class Number>
BasicIndex<Number> divide(const BasicIndex<Number>& index, NumberOf<Number> divisor);
template <class Number>
BasicIndex<Number> modulo(const BasicIndex<Number>& index, NumberOf<Number> modulus);
template <class Number>
BasicIndex<Number> clamp(const BasicIndex<Number>& index, NumberOf<Number> low,
                         NumberOf<Number> high);

/// Replaces every Variable and Computed atom by what `replace` gives for it, and simplifies again.
template <class Number>
BasicIndex<Number> substitute(
    const BasicIndex<Number>& index,
    NumberOf<std::function<BasicIndex<Number>(const BasicAtomPtr<Number>&)>> replace);

template <class Number>
std::ostream& operator<<(std::ostream& stream, const BasicIndex<Number>& index);

using Index = BasicIndex<ir::Size>;
using Atom = BasicAtom<ir::Size>;
using AtomPtr = BasicAtomPtr<ir::Size>;
using Term = BasicTerm<ir::Size>;

inline Index variable(int id, const ir::Size& extent) {
  return leaf(AtomKind::Variable, id, extent);
}

inline Index computed(int instruction, const ir::Size& extent) {
  return leaf(AtomKind::Computed, instruction, extent);
}

}  // namespace envoi::fusion

/// A schedule and its parts for the sizes of one call.
namespace envoi::bound {

using Index = fusion::BasicIndex<std::int64_t>;
using Atom = fusion::BasicAtom<std::int64_t>;
using AtomPtr = fusion::BasicAtomPtr<std::int64_t>;
using Term = fusion::BasicTerm<std::int64_t>;

inline Index variable(int id, std::int64_t extent) {
  return fusion::leaf(Atom::Kind::Variable, id, extent);
}

/// Simplifies again, since numbers show more than expressions do.
Index bind(const fusion::Index& index, const ir::Bindings& bindings);

}  // namespace envoi::bound
