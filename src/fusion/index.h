#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <vector>

/// The arithmetic that views turn into inside a kernel.
namespace envoi::fusion {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

struct Term {
  std::int64_t factor;
  AtomPtr atom;
};

/// constant + sum(factor * atom), in a canonical order. The functions below simplify it with the
/// ranges of its atoms, so a chain of views that amounts to strides has only Variable atoms.
class Index {
 public:
  Index(std::int64_t constant = 0) : constant_(constant) {}  // NOLINT(*-explicit-*)
  explicit Index(AtomPtr atom);

  [[nodiscard]] std::int64_t constant() const { return constant_; }
  [[nodiscard]] const std::vector<Term>& terms() const { return terms_; }
  /// Bounds that hold, though they need not be reached.
  [[nodiscard]] std::int64_t min() const;
  [[nodiscard]] std::int64_t max() const;
  [[nodiscard]] std::uint64_t hash() const;

  /// Whether every atom is a Variable.
  [[nodiscard]] bool is_affine() const;
  /// How far the index moves when `variable` grows by one. Nothing if that varies, or if the index
  /// holds a Computed atom, whose dependence only its kernel knows.
  [[nodiscard]] std::optional<std::int64_t> stride(int variable) const;

  bool operator==(const Index& other) const;
  friend Index operator+(const Index& left, const Index& right);
  friend Index operator*(const Index& index, std::int64_t factor);

 private:
  std::int64_t constant_ = 0;
  std::vector<Term> terms_;
};

struct Atom {
  enum class Kind : std::uint8_t {
    Variable,  ///< Loop variable `id`, from 0 to `max`.
    Digit,     ///< (operand / divisor) % modulus, with no modulus if that is 0. operand >= 0.
    Clamp,     ///< The operand, clamped between `min` and `max`.
    Computed,  ///< The int64 result of instruction `id`, clamped between 0 and `max`.
  };

  Kind kind = Kind::Variable;
  int id = 0;
  Index operand;
  std::int64_t divisor = 1;
  std::int64_t modulus = 0;
  std::int64_t min = 0;
  std::int64_t max = 0;
  std::uint64_t hash = 0;

  bool operator==(const Atom&) const = default;
};

/// A variable of extent 1 is the constant 0.
Index variable(int id, std::int64_t extent);
Index computed(int instruction, std::int64_t extent);
/// `index` is never negative, and the other operand is positive.
Index divide(const Index& index, std::int64_t divisor);
Index modulo(const Index& index, std::int64_t modulus);
Index clamp(const Index& index, std::int64_t low, std::int64_t high);

/// Replaces every Variable and Computed atom by what `leaf` gives for it, and simplifies again.
Index substitute(const Index& index, const std::function<Index(const AtomPtr&)>& leaf);

std::ostream& operator<<(std::ostream& stream, const Index& index);

}  // namespace envoi::fusion
