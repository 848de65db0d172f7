#pragma once

#include <cstddef>
#include <cstdint>

#include "envoi/tensor.h"

/// Quantized weights as the kernels read them: a panel of columns at a time, as one stream.
namespace envoi::cpu {

/// Of any instruction set. The others divide it.
inline constexpr std::int64_t kWidestPanel = 32;

/// A panel holds its groups in order. A group holds each column's scale, then each column's zero
/// if there are any, and then the codes: for each `codes_in_word()` steps of depth, a 32-bit word
/// for each column.
struct QuantizedFormat {
  /// Every size of group is a multiple of this, and so is every depth at which a kernel starts.
  static constexpr std::int64_t kDepthUnit = 8;

  std::int64_t bits;
  std::int64_t group;
  DType scale_type;
  std::int64_t scale_bytes;
  bool has_zeros;

  [[nodiscard]] constexpr std::int64_t codes_in_word() const { return 32 / bits; }
  // These are for one column.
  [[nodiscard]] constexpr std::int64_t header_bytes() const {
    return scale_bytes + (has_zeros ? 1 : 0);
  }
  [[nodiscard]] constexpr std::int64_t group_bytes() const {
    return header_bytes() + group * bits / 8;
  }
};

/// Rows of the left operand, as `prepare_row` leaves them for `multiply_rows`. They are one stream:
/// for each kDepthUnit steps of a group, each row has so many floats, in a form that only the
/// kernels know, and then each has the sum of its group.
struct PreparedRows {
  /// For more rows, it is faster to expand the weights.
  static constexpr std::int64_t kMost = 16;

  float* values;
  std::int64_t rows;
  std::int64_t groups;
};

}  // namespace envoi::cpu
