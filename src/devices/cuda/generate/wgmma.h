#pragma once

#include <string_view>

#include "devices/cuda/generate/kernel_writer.h"

namespace envoi::cuda {

enum class WgmmaForm : std::uint8_t {
  /// (sums, left, right) adds the product of two tiles in shared memory.
  Add,
  /// The same, in place of what the sums held.
  Replace,
  /// The left operand is four registers. A right tile of a half type is transposed.
  AddFromRegisters,
  ReplaceFromRegisters,
};

/// Defines a function for 64 rows and a depth of 32 bytes. The instruction names each of its sums,
/// so its text depends on the number of columns. `dtype` is that of the right operand: float32 is
/// read as TF32, int8 meets uint8, and uint8 holds E4M3 codes.
void write_wgmma(KernelWriter& writer, std::string_view name, WgmmaForm form, DType dtype,
                 std::int64_t columns);

}  // namespace envoi::cuda
