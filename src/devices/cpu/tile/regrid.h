#pragma once

#include <optional>

#include "fusion/kernel.h"

namespace envoi::cpu {

/// The terms of `index` that depend on the column and on nothing else.
bound::Index column_part(const bound::Index& index);

/// The mean size of the pieces on which `index` is linear, in the first rows and columns of a grid.
double mean_piece_size(const bound::Index& index, std::int64_t rows, std::int64_t columns);

/// Walking a piece costs as much as looking up so many addresses in a table.
inline constexpr double kSmallPiece = 24;

/// A kernel that shuffles a short last axis is linear only on tiny pieces. If longer rows confine
/// that to a pattern that every row repeats, which a table can hold, this gives the kernel on such
/// rows.
std::optional<bound::Kernel> with_longer_rows(const bound::Kernel& kernel);

}  // namespace envoi::cpu
