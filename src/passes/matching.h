#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "ir/value.h"

/// What passes ask about a value.
namespace envoi::passes {

/// How many views or casts in a row a pattern looks through. It keeps a pass linear in any graph.
inline constexpr int kMaxSkipped = 16;

/// Whether the value is its first operand, unchanged.
bool is_identity(ir::Value value);

/// Gives a value with the elements of its argument, in any shape, or nothing.
using Pattern = std::function<std::optional<ir::Value>(ir::Value)>;

/// Tries `pattern` on each float value, whose operands have been replaced already.
ir::Graph replace_matches(const ir::Graph& graph, const Pattern& pattern);

/// Skips operators of one operand.
template <class... Kinds>
ir::Value beneath(ir::Value value) {
  for (int skipped = 0; skipped < kMaxSkipped && value.node().is<Kinds...>(); ++skipped) {
    value = value.input(0);
  }
  return value;
}

/// Both orders of the operands of a commutative operator. None, for another operator.
std::vector<std::pair<ir::Value, ir::Value>> operand_orders(ir::Value value, ir::ElementOp op);

/// A program may cast one tensor twice.
bool is_same(ir::Value left, ir::Value right);

/// The number that fills a float value.
std::optional<double> number_in(ir::Value value);

/// Whether that number is the size, in every call.
bool is_filled_with(ir::Value value, const ir::Size& size);

struct Scaled {
  ir::Value value;
  double factor;
};

/// If the value is x * c or x / c for a number c.
std::optional<Scaled> split_scale(ir::Value value);
/// The factor is not rounded to a half type.
ir::Value apply_scale(const Scaled& scaled);
/// Kernels hold a scale in float32. Only a positive one leaves a bias of -inf as it is.
bool is_usable_scale(double scale);

/// The value with one element for each row, in any shape, that `value` repeats along the rows.
std::optional<ir::Value> repeated_along_rows(ir::Value value);

/// The operand of a reduction of this kind along the last axis alone, beneath any reshapes.
std::optional<ir::Value> reduced_rows(ir::Value value, ir::Reduction kind);

/// These undo a view before they add one, so that no pair is left for a later pattern to see.
ir::Value reshape_once(ir::Value x, const ir::Shape& shape);
ir::Value permute_once(ir::Value x, const ir::Dims& axes);

}  // namespace envoi::passes
