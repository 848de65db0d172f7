#pragma once

#include <optional>

#include "fusion/numbers.h"
#include "fusion/schedule.h"

namespace envoi::cuda {

/// A stack of matrices, as cuBLAS takes it.
template <class Number>
struct MatrixLayout {
  /// Whether columns are contiguous, and not rows.
  bool transposed = false;
  Number pitch = 0;
  Number batch_pitch = 0;
};

/// A symbolic view that has one has it at any sizes.
template <class Number>
std::optional<MatrixLayout<Number>> matrix_layout(const fusion::BasicView<Number>& view) {
  using fusion::surely_at_most;
  const std::size_t row_axis = view.dims.size() - 2;
  const Number& rows = view.dims[row_axis];
  const Number& columns = view.dims.back();
  const Number& row_pitch = rows == 1 ? columns : view.strides[row_axis];
  const Number& column_pitch = view.strides.back();

  MatrixLayout<Number> layout;
  if (column_pitch == 1 && surely_at_most(columns, row_pitch)) {
    layout.pitch = row_pitch;
  } else if ((rows == 1 || row_pitch == 1) && surely_at_most(rows, column_pitch)) {
    layout = {.transposed = true, .pitch = column_pitch};
  } else {
    return std::nullopt;
  }

  Number matrices = 1;
  for (std::size_t axis = row_axis; axis-- > 0;) {
    if (matrices == 1) {
      layout.batch_pitch = view.strides[axis];
    } else if (view.dims[axis] != 1 && view.strides[axis] != matrices * layout.batch_pitch) {
      return std::nullopt;
    }
    matrices = matrices * view.dims[axis];
  }
  return layout;
}

}  // namespace envoi::cuda
