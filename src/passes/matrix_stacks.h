#pragma once

#include <optional>

#include "ir/value.h"

/// A value of rank 2 or more as a stack of matrices, whatever its leading axes are.
namespace envoi::passes {

/// `leading`, followed by the last two sizes of x.
ir::Shape stack_shape(ir::Shape leading, ir::Value x);
ir::Shape leading_sizes(ir::Value x);

/// Skips the reshapes that change only the leading axes.
ir::Value before_restacking(ir::Value x);

ir::Value transpose_matrices(ir::Value x);

/// Matrix n of a stack is matrix n / copies of `distinct`.
struct Repetition {
  ir::Value distinct;
  std::int64_t copies;
};

/// Finds the broadcast with which a model gives each query head its own keys or values.
std::optional<Repetition> find_repetition(ir::Value x);

}  // namespace envoi::passes
