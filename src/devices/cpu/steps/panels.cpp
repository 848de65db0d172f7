#include "devices/cpu/steps/panels.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {

void pack_panels(const Kernels& kernels, void* to, const Matrix& matrix) {
  const std::int64_t width = kernels.panel_width;
  const auto bytes = static_cast<std::int64_t>(dtype_size(matrix.dtype));
  const Copy copy = kernels.copy(bytes);
  for (std::int64_t column = 0; column < matrix.columns; column += width) {
    std::byte* panel = static_cast<std::byte*>(to) + column * matrix.rows * bytes;
    if (column + width > matrix.columns) {
      std::memset(panel, 0, width * matrix.rows * bytes);
    }
    copy(panel, {width, 1}, matrix.data + column * matrix.strides.column * bytes, matrix.strides,
         matrix.rows, std::min(width, matrix.columns - column));
  }
}

void pack_float_panels(const Kernels& kernels, float* to, const Matrix& matrix, void* staging) {
  if (matrix.dtype == DType::Float32) {
    pack_panels(kernels, to, matrix);
    return;
  }
  pack_panels(kernels, staging, matrix);
  widen(kernels, to, staging, matrix.dtype,
        matrix.rows * round_up(matrix.columns, kernels.panel_width));
}

std::int64_t matrix_offset(const bound::View& view, std::int64_t number) {
  std::int64_t offset = view.offset;
  for (std::int64_t axis = std::ssize(view.dims) - 3; axis >= 0; --axis) {
    offset += number % view.dims[axis] * view.strides[axis];
    number /= view.dims[axis];
  }
  return offset;
}

Panels::Panels(bound::View view, Planner& planner)
    : kernels_(planner.kernels),
      view_(std::move(view)),
      depth_(view_.dims.end()[-2]),
      columns_(view_.dims.back()),
      element_bytes_(static_cast<std::int64_t>(dtype_size(view_.dtype))) {
  // Leading axes that only repeat the rest need no copies of their own.
  while (view_.dims.size() > 2 && (view_.strides[0] == 0 || view_.dims[0] == 1)) {
    view_.dims.erase(view_.dims.begin());
    view_.strides.erase(view_.strides.begin());
  }
  matrices_ = ir::product(view_.dims) / (depth_ * columns_);

  if (const ir::WeightPtr& weight = planner.weight(view_.buffer)) {
    const bool repeats = ir::product(view_.dims) > weight->type.count();
    repeats ? planner.use(view_.buffer) : pack_constant(weight, planner);
  }
}

PackedRows Panels::packed_rows() const {
  const std::int64_t width = kernels_.panel_width;
  const auto position = [width, depth = depth_](const bound::Index& row,
                                                const bound::Index& column) {
    return (divide(row, width) * depth + column) * width + modulo(row, width);
  };
  return {packed_, round_up(columns_, width) * depth_, depth_, position};
}

void Panels::reserve(const Box& largest, Planner& planner) {
  if (packed_ == nullptr || view_.dtype != DType::Float32) {
    const std::int64_t count = largest.rows * round_up(largest.columns, kernels_.panel_width);
    floats_ = planner.each_thread.reserve(count * sizeof(float));
    staging_ = planner.each_thread.reserve(count * sizeof(std::uint16_t));
  }
}

void Panels::pack_constant(const ir::WeightPtr& weight, Planner& planner) {
  const std::int64_t width = kernels_.panel_width;
  const std::int64_t panels = divide_up(columns_, width);
  const std::int64_t panel_bytes = depth_ * width * element_bytes_;
  const auto fill = [&](std::byte* to, const std::byte* stored) {
    const int threads = planner.threads_for(0.1 * static_cast<double>(weight->type.count()));
    parallel(threads, matrices_ * panels, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        const std::int64_t column = *task % panels * width;
        const Box panel{0, column, depth_, std::min(width, columns_ - column)};
        pack_panels(kernels_, to + *task * panel_bytes, part(stored, *task / panels, panel));
      }
    });
  };
  ir::Dims details = view_.dims;
  details.insert(details.end(), view_.strides.begin(), view_.strides.end());
  details.push_back(view_.offset);
  packed_ = planner.weights.derived(weight, WeightForms::Form::Panels, std::move(details),
                                    matrices_ * panels * panel_bytes, fill);
}

Matrix Panels::part(const std::byte* buffer, std::int64_t number, const Box& block) const {
  const Strides strides = {view_.strides.end()[-2], view_.strides.back()};
  const std::int64_t start =
      matrix_offset(view_, number) + block.row * strides.row + block.column * strides.column;
  return {buffer + start * element_bytes_, view_.dtype, strides, block.rows, block.columns};
}

const std::byte* Panels::packed_at(std::int64_t number, const Box& block) const {
  const std::int64_t width = kernels_.panel_width;
  const std::int64_t column = number % matrices_ * round_up(columns_, width) + block.column;
  return packed_ + (column * depth_ + block.row * width) * element_bytes_;
}

void Panels::provide(Product& product, Call& call, int thread, std::int64_t number,
                     const Box& block) const {
  const std::int64_t width = kernels_.panel_width;
  if (packed_ != nullptr && view_.dtype == DType::Float32) {
    product.right = reinterpret_cast<const float*>(packed_at(number, block));
    product.panel_stride = depth_ * width;
    return;
  }
  auto* floats = call.scratch<float>(thread, floats_);
  product.right = floats;
  product.panel_stride = block.rows * width;
  if (packed_ == nullptr) {
    pack_float_panels(kernels_, floats, part(call.buffer(view_.buffer), number, block),
                      call.scratch(thread, staging_));
    return;
  }
  for (std::int64_t column = 0; column < block.columns; column += width) {
    widen(kernels_, floats + column * block.rows,
          packed_at(number, {block.row, block.column + column}), view_.dtype, block.rows * width);
  }
}

void Panels::announce(Product& product, std::int64_t number, const Box& block) const {
  if (packed_ != nullptr) {
    product.upcoming = packed_at(number, block);
    product.upcoming_element_bytes = element_bytes_;
    product.upcoming_panel_stride = depth_ * kernels_.panel_width;
  }
}

}  // namespace envoi::cpu
