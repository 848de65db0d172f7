#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fusion/index.h"
#include "ir/ops.h"

namespace envoi::fusion {

/// A position in Schedule::buffers.
using BufferId = int;

/// The ids of a kernel's two loop variables.
inline constexpr int kRow = 0;
inline constexpr int kColumn = 1;

/// One operation on one element. No result has a half type: halves are held as float32.
struct Instruction {
  enum class Kind : std::uint8_t {
    /// The element at (row, column) of what the step's operator computed. Where a device offers
    /// several, the constant `index` chooses.
    Anchor,
    Literal,   ///< `bits`, as in ir::Literal.
    Load,      ///< buffer[index], converted from `storage`.
    Position,  ///< `index`, as int64.
    InRange,   ///< 0 <= index < extent, as bool.
    Apply,     ///< `op` of the operands. Never ScaleShift, nor a recipe.
    /// The operand, cast to `storage` as ir::Cast does. From float32 to a half type, it only
    /// rounds.
    Cast,
    /// The operand's bits as `dtype`. If either side stands for a half type, `storage` names it.
    Bitcast,
    /// The first operand. If the second is false, the call fails with Schedule::messages[message].
    Check,
    /// buffer[index] meets the operand, converted to `storage`, as `combine` says. It has no
    /// result.
    Store,
  };

  Kind kind = Kind::Literal;
  DType dtype = DType::Float32;
  /// Earlier instructions.
  std::vector<int> operands = {};
  DType storage = DType::Float32;
  ir::ElementOp op = ir::ElementOp::Add;
  std::uint64_t bits = 0;
  BufferId buffer = -1;
  /// In elements. For a Load or Store it is always inside the buffer.
  Index index = 0;
  std::int64_t extent = 0;
  ir::Combine combine = ir::Combine::Replace;
  int message = -1;

  bool operator==(const Instruction&) const = default;
};

/// Straight-line code for each (row, column) of a grid that is never empty. Memory is most often
/// contiguous along a row. The last instruction is the outcome: a prologue's value, or else the
/// kernel's one Store.
struct Kernel {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::vector<Instruction> code;

  /// The row-major position of (row, column) in the grid.
  [[nodiscard]] Index position() const {
    return variable(kRow, rows) * columns + variable(kColumn, columns);
  }
};

std::string to_string(const Kernel& kernel);

}  // namespace envoi::fusion
