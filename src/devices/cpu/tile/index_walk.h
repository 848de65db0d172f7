#pragma once

#include <cstdint>

#include "devices/cpu/kernels.h"
#include "fusion/index.h"

/// Evaluates an index a rectangle at a time. Views give indices that are linear on large pieces, so
/// a roll or a padded, reshaped window costs a few strided copies and no work for each element.
namespace envoi::cpu {

/// A part of a kernel's grid.
struct Box {
  std::int64_t row = 0;
  std::int64_t column = 0;
  std::int64_t rows = 1;
  std::int64_t columns = 1;

  [[nodiscard]] std::int64_t count() const { return rows * columns; }
};

/// A function on a box: its value in the first corner, and its slopes.
struct Linear {
  std::int64_t start = 0;
  Strides strides;
};

/// Gives the values of Computed atoms.
class Computations {
 public:
  /// The value in the first corner of `box`, which shrinks to where that value holds.
  virtual std::int64_t value(int instruction, Box& box) const = 0;

 protected:
  ~Computations() = default;
};

/// For looking at an index before any value is known.
class ZeroComputations : public Computations {
 public:
  std::int64_t value(int /*instruction*/, Box& /*box*/) const override { return 0; }
};

/// Shrinks `box` towards its first corner until `index` is linear on it.
Linear linearize(const bound::Index& index, const Computations& computations, Box& box);

/// Shrinks `box` until `linear` stays on one side of both bounds. Tells whether that is between
/// them.
bool separate(const Linear& linear, std::int64_t low, std::int64_t high, Box& box);

/// Covers `area`. `visit` gets a box, shrinks it as it likes, and deals with what is left of it.
template <class Visit>
void cover(Box area, const Visit& visit) {
  while (area.rows > 0) {
    Box piece = area;
    visit(piece);
    const std::int64_t band = piece.rows;
    const std::int64_t end = area.column + area.columns;
    for (std::int64_t column = area.column + piece.columns; column < end; column += piece.columns) {
      piece = {area.row, column, band, end - column};
      visit(piece);
      if (piece.rows < band) {
        cover({area.row + piece.rows, column, band - piece.rows, piece.columns}, visit);
      }
    }
    area.row += band;
    area.rows -= band;
  }
}

}  // namespace envoi::cpu
