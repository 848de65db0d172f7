#include "devices/cpu/steps/panels.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "devices/cpu/thread_pool.h"
#include "runtime/narrow_weights.h"

namespace envoi::cpu {
namespace {

/// A smaller weight stays in the caches, where widening it would only take time.
constexpr std::int64_t kFewestNarrowed = 1 << 16;
/// Up to so many rows widen a half type in registers. More share a block that is widened once.
constexpr std::int64_t kMostRowsOfHalves = 24;
/// Packed panels follow their dtype, and keep their alignment.
constexpr std::size_t kHeaderBytes = 64;

DType narrowest_type(const ir::Type& type, const std::byte* stored) {
  if (type.count() < kFewestNarrowed) {
    return type.dtype;
  }
  return runtime::exact_half_type(type, stored).value_or(type.dtype);
}

}  // namespace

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

void pack_pair_panels(const Kernels& kernels, float* to, const Matrix& matrix) {
  const auto [row_stride, column_stride] = matrix.strides;
  const std::int64_t pairs = divide_up(matrix.rows, 2);
  if (row_stride == 1 && column_stride % 2 == 0 && matrix.rows % 2 == 0) {
    pack_panels(kernels, to,
                {matrix.data, DType::Float32, {1, column_stride / 2}, pairs, matrix.columns});
    return;
  }
  const std::int64_t width = kernels.panel_width;
  for (std::int64_t column = 0; column < matrix.columns; column += width, to += pairs * width) {
    const auto* from = reinterpret_cast<const std::uint16_t*>(matrix.data) + column * column_stride;
    const std::int64_t columns = std::min(width, matrix.columns - column);
    if (column_stride == 1) {
      kernels.pair_rows(to, from, row_stride, matrix.rows, columns);
      continue;
    }
    std::memset(to, 0, pairs * width * sizeof(float));
    for (std::int64_t half = 0; half < 2; ++half) {
      kernels.copy(sizeof(std::uint16_t))(
          reinterpret_cast<std::uint16_t*>(to) + half, {2 * width, 2}, from + half * row_stride,
          {2 * row_stride, column_stride}, (matrix.rows + 1 - half) / 2, columns);
    }
  }
}

std::int64_t matrix_offset(const bound::View& view, std::int64_t number) {
  std::int64_t offset = view.offset;
  for (std::int64_t axis = std::ssize(view.dims) - 3; axis >= 0; --axis) {
    offset += number % view.dims[axis] * view.strides[axis];
    number /= view.dims[axis];
  }
  return offset;
}

Panels::Panels(bound::View view, Planner& planner, bool in_pairs)
    : kernels_(planner.kernels),
      view_(std::move(view)),
      in_pairs_(in_pairs),
      depth_(divide_up(view_.dims.end()[-2], in_pairs ? 2 : 1)),
      columns_(view_.dims.back()),
      element_bytes_(static_cast<std::int64_t>(dtype_size(view_.dtype))),
      packed_type_(in_pairs ? DType::Float32 : view_.dtype) {
  // Leading axes that only repeat the rest need no copies of their own.
  while (view_.dims.size() > 2 && (view_.strides[0] == 0 || view_.dims[0] == 1)) {
    view_.dims.erase(view_.dims.begin());
    view_.strides.erase(view_.strides.begin());
  }
  matrices_ = ir::product(view_.dims) / (view_.dims.end()[-2] * columns_);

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
  const std::int64_t count = round_up(columns_, width) * depth_;
  if (!in_pairs_) {
    return {packed_, packed_type_, count, depth_, position};
  }
  const auto in_pair = [position](const bound::Index& row, const bound::Index& column) {
    return position(row, divide(column, 2)) * 2 + modulo(column, 2);
  };
  return {packed_, view_.dtype, 2 * count, view_.dims.end()[-2], in_pair};
}

void Panels::reserve(const Box& largest, Planner& planner) {
  if (packed_ == nullptr || packed_type_ != DType::Float32) {
    const std::int64_t count = largest.rows * round_up(largest.columns, kernels_.panel_width);
    floats_ = planner.each_thread.reserve(count * sizeof(float));
    staging_ = planner.each_thread.reserve(count * sizeof(std::uint16_t));
  }
}

void Panels::pack_constant(const ir::WeightPtr& weight, Planner& planner) {
  const std::int64_t width = kernels_.panel_width;
  const std::int64_t panels = divide_up(columns_, width);
  std::size_t panel_bytes = 0;
  const auto measure = [&](const std::byte* stored) {
    packed_type_ = in_pairs_ ? packed_type_ : narrowest_type(weight->type, stored);
    panel_bytes = depth_ * width * dtype_size(packed_type_);
    return kHeaderBytes + matrices_ * panels * panel_bytes;
  };
  const auto fill = [&](std::byte* to, const std::byte* stored) {
    std::memcpy(to, &packed_type_, sizeof(packed_type_));
    const int threads = planner.threads_for(0.1 * static_cast<double>(weight->type.count()));
    parallel(threads, matrices_ * panels, [&](Tasks& tasks) {
      std::vector<float> floats(is_narrowed() ? depth_ * width : 0);
      while (const auto task = tasks.next()) {
        const std::int64_t column = *task % panels * width;
        const Box panel{0, column, depth_, std::min(width, columns_ - column)};
        const Matrix source = part(stored, *task / panels, panel);
        std::byte* target = to + kHeaderBytes + *task * panel_bytes;
        if (in_pairs_) {
          pack_pair_panels(kernels_, reinterpret_cast<float*>(target), source);
        } else if (is_narrowed()) {
          pack_panels(kernels_, floats.data(), source);
          convert(kernels_, target, packed_type_, floats.data(), DType::Float32, depth_ * width);
        } else {
          pack_panels(kernels_, target, source);
        }
      }
    });
  };
  ir::Dims details = view_.dims;
  details.insert(details.end(), view_.strides.begin(), view_.strides.end());
  details.push_back(view_.offset);
  const auto form = in_pairs_ ? WeightForms::Form::PairPanels : WeightForms::Form::Panels;
  const std::byte* packed =
      planner.weights.derived(weight, form, std::move(details), measure, fill);
  std::memcpy(&packed_type_, packed, sizeof(packed_type_));
  packed_ = packed + kHeaderBytes;
}

Matrix Panels::part(const std::byte* buffer, std::int64_t number, const Box& block) const {
  const Strides strides = {view_.strides.end()[-2], view_.strides.back()};
  const std::int64_t unit = in_pairs_ ? 2 : 1;
  const std::int64_t row = block.row * unit;
  const std::int64_t rows = std::min(block.rows * unit, view_.dims.end()[-2] - row);
  const std::int64_t start =
      matrix_offset(view_, number) + row * strides.row + block.column * strides.column;
  return {buffer + start * element_bytes_, view_.dtype, strides, rows, block.columns};
}

const std::byte* Panels::packed_at(std::int64_t number, const Box& block) const {
  const std::int64_t width = kernels_.panel_width;
  const std::int64_t column = number % matrices_ * round_up(columns_, width) + block.column;
  return packed_ + (column * depth_ + block.row * width) * dtype_size(packed_type_);
}

void Panels::provide(Product& product, Call& call, int thread, std::int64_t number,
                     const Box& block) const {
  const std::int64_t width = kernels_.panel_width;
  const bool takes_halves = product.rows <= kMostRowsOfHalves && product.table == nullptr &&
                            product.term == Term::Product;
  if (packed_ != nullptr && (packed_type_ == DType::Float32 || takes_halves)) {
    product.right = packed_at(number, block);
    product.right_type = packed_type_;
    product.panel_stride = depth_ * width;
    return;
  }
  auto* floats = call.scratch<float>(thread, floats_);
  product.right = floats;
  product.panel_stride = block.rows * width;
  if (packed_ == nullptr) {
    const Matrix source = part(call.buffer(view_.buffer), number, block);
    in_pairs_ ? pack_pair_panels(kernels_, floats, source)
              : pack_float_panels(kernels_, floats, source, call.scratch(thread, staging_));
    return;
  }
  for (std::int64_t column = 0; column < block.columns; column += width) {
    widen(kernels_, floats + column * block.rows,
          packed_at(number, {block.row, block.column + column}), packed_type_, block.rows * width);
  }
}

void Panels::announce(Product& product, std::int64_t number, const Box& block) const {
  if (packed_ != nullptr) {
    product.upcoming = packed_at(number, block);
    product.upcoming_element_bytes = static_cast<std::int64_t>(dtype_size(packed_type_));
    product.upcoming_panel_stride = depth_ * kernels_.panel_width;
  }
}

}  // namespace envoi::cpu
