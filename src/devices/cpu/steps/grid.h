#pragma once

#include <algorithm>
#include <cstdint>

#include "devices/cpu/tile/index_walk.h"

namespace envoi::cpu {

/// A matrix cut into blocks, which are numbered along the rows.
class Grid {
 public:
  Grid() = default;
  Grid(std::int64_t rows, std::int64_t columns, const Box& block)
      : rows_(rows),
        columns_(columns),
        block_{0, 0, std::min(block.rows, rows), std::min(block.columns, columns)},
        across_(divide_up(columns, block.columns)) {}

  [[nodiscard]] std::int64_t size() const { return divide_up(rows_, block_.rows) * across_; }
  [[nodiscard]] std::int64_t across() const { return across_; }
  /// The shape of the largest block.
  [[nodiscard]] const Box& block() const { return block_; }

  Box operator[](std::int64_t number) const {
    const std::int64_t row = number / across_ * block_.rows;
    const std::int64_t column = number % across_ * block_.columns;
    return {row, column, std::min(block_.rows, rows_ - row),
            std::min(block_.columns, columns_ - column)};
  }

 private:
  std::int64_t rows_ = 1;
  std::int64_t columns_ = 1;
  Box block_;
  std::int64_t across_ = 1;
};

/// The size of the fewest equal parts of `total` that are a multiple of `unit` and about `most`.
constexpr std::int64_t even_part(std::int64_t total, std::int64_t most, std::int64_t unit = 1) {
  const std::int64_t parts = divide_up(total, std::max(most / unit, std::int64_t{1}) * unit);
  return round_up(divide_up(total, parts), unit);
}

}  // namespace envoi::cpu
