#pragma once

#include <cstdint>
#include <vector>

#include "fusion/index.h"
#include "ir/ops.h"

namespace envoi::fusion {

/// A position in Schedule::buffers.
using BufferId = int;

/// The ids of a kernel's two loop variables.
inline constexpr int kRow = 0;
inline constexpr int kColumn = 1;

enum class InstructionKind : std::uint8_t {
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
  /// result, and does nothing if a second operand is false.
  Store,
};

/// One operation on one element. No result has a half type: halves are held as float32.
template <class Number>
struct BasicInstruction {
  using Kind = InstructionKind;

  Kind kind = Kind::Literal;
  DType dtype = DType::Float32;
  /// Earlier instructions.
  std::vector<int> operands = {};
  DType storage = DType::Float32;
  ir::ElementOp op = ir::ElementOp::Add;
  std::uint64_t bits = 0;
  BufferId buffer = -1;
  /// In elements. For a Load or Store it is always inside the buffer.
  BasicIndex<Number> index = 0;
  Number extent = 0;
  ir::Combine combine = ir::Combine::Replace;
  int message = -1;

  bool operator==(const BasicInstruction&) const = default;
};

/// Straight-line code for each (row, column) of a grid that is never empty. Memory is most often
/// contiguous along a row. The last instruction is the outcome: a prologue's value, or else the
/// kernel's one Store.
template <class Number>
struct BasicKernel {
  Number rows = 1;
  Number columns = 1;
  std::vector<BasicInstruction<Number>> code;

  /// The row-major position of (row, column) in the grid.
  [[nodiscard]] BasicIndex<Number> position() const {
    return leaf(AtomKind::Variable, kRow, rows) * columns +
           leaf(AtomKind::Variable, kColumn, columns);
  }
};

using Instruction = BasicInstruction<ir::Size>;
using Kernel = BasicKernel<ir::Size>;

}  // namespace envoi::fusion

namespace envoi::bound {

using Instruction = fusion::BasicInstruction<std::int64_t>;
using Kernel = fusion::BasicKernel<std::int64_t>;

}  // namespace envoi::bound
