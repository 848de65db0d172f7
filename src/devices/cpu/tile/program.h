#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "devices/cpu/step.h"
#include "devices/cpu/tile/index_walk.h"
#include "fusion/kernel.h"

namespace envoi::cpu {

/// What a value depends on, as two bits. That decides how often, and on what, it is computed.
enum Level : std::uint8_t {
  kUniform = 0,   ///< Once, on one block.
  kByRow = 1,     ///< For each tile, on its first column.
  kByColumn = 2,  ///< On a whole tile, whenever the columns change.
  kVarying = 3,   ///< On every tile.
};

/// Where in a buffer a tile's elements are: `index`, plus the lookups of either kind.
struct Address {
  /// factor * clamp(value, 0, max), for a value that differs along a row.
  struct Lookup {
    int value;
    std::int64_t factor;
    std::int64_t max;
  };

  fusion::BufferId buffer = -1;
  bound::Index index;
  std::vector<Lookup> lookups;
  /// The same for values that differ only from row to row, as an embedding's tokens do. Each row is
  /// then one copy with `column_stride`.
  std::vector<Lookup> row_lookups;
  /// An index that takes many divisions to find a row has its start in each row worked out once.
  std::vector<std::int64_t> row_starts;
  std::int64_t column_stride = 0;
  /// For a load: what an irregular pattern that is the same in every row adds in each column.
  std::vector<std::int64_t> column_offsets;

  /// As for `index` alone.
  Linear linearize(const Computations& computations, Box& box) const;
};

/// Computes the value that has its position, as a dense tile.
struct Operation {
  enum class Kind : std::uint8_t {
    Literal,
    Anchor,
    Load,
    Position,
    InRange,
    Apply,
    /// Repeats a uniform value, or one of each row, across the tile.
    Spread,
    Check,
  };

  Kind kind = Kind::Literal;
  Level level = kUniform;
  std::size_t element_bytes = 0;
  /// Those of `map` come first. The rest are read by the address.
  std::vector<int> operands = {};
  Map map = nullptr;
  Copy copy = nullptr;
  Address address = {};
  /// The buffer's size for a Load, and the extent for InRange.
  std::int64_t extent = 0;
  std::uint64_t bits = 0;
  int message = -1;
  /// Its register in the thread's scratch memory.
  std::size_t offset = 0;
};

/// A fused kernel, compiled to calls of precompiled loops on tiles that stay in the L1 cache.
struct TileProgram {
  struct Store {
    Address address;
    DType dtype;
    ir::Combine combine;
    /// Set if the store combines, and a row's elements are neighbours in the target.
    CombineRow combine_row = nullptr;
  };

  /// A prologue gives its value, and a body takes its anchor, in the wide_type of their dtype.
  TileProgram(const bound::Kernel& kernel, Planner& planner);

  /// Decides how to treat the caches on a grid so large.
  void expect_elements(std::int64_t count);

  /// The shape of the tiles for an area so wide.
  [[nodiscard]] Box tile_for(std::int64_t columns) const;

  const Kernels* kernels;
  std::vector<Operation> operations;
  /// The operations that are needed, by level and in order.
  std::array<std::vector<int>, 4> sections;
  /// The value of each of the kernel's instructions.
  std::vector<int> values;
  int result = -1;
  std::optional<Store> store;

  /// The most elements in a tile.
  std::int64_t capacity = 0;
  /// Whether memory is walked across its rows, which square tiles suit.
  bool transposes = false;
  /// False if the program loads from its target, or learns the address only as it computes.
  bool may_compute_in_target = false;
  /// If the grid is too large for the caches, the operations that share out the fetching of the
  /// next tile, so that memory is busy while they compute. Else 0.
  std::int64_t prefetch_steps = 0;
  /// Whether the target is so large that its start would leave the caches before its end is
  /// written.
  bool bypasses_cache = false;
  double cycles_per_element = 0;
  /// In the thread's scratch memory: an Operand for each value, and a tile of addresses.
  std::size_t operands_offset = 0;
  std::size_t addresses_offset = 0;
};

}  // namespace envoi::cpu
