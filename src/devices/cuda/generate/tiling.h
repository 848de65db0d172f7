#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "devices/cuda/gpu.h"

/// The ways to cut a matmul or convolution into the tiles of the tensor-core kernels.
namespace envoi::cuda {

inline constexpr int kTileDepth = 64;

struct ProductSizes {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  /// A grouped convolution is so many such products, side by side.
  std::int64_t sections = 1;
};

struct Tile {
  int rows;
  int columns;
  /// How many sets of 128 threads share the tile.
  int warpgroups;
};

struct Tiling {
  Tile tile;
  /// Whether it is for kernels/product_stream.cuh, and not kernels/product.cuh.
  bool streams = false;
  int splits = 1;
  std::int64_t blocks = 1;
  std::int64_t steps = 1;
  std::int64_t stages = 1;
  int resident_blocks = 1;
  double nanoseconds = 0;

  [[nodiscard]] std::int64_t shared_bytes() const;
};

/// Every tiling that fits the GPU, by its estimated time.
std::vector<Tiling> ranked_tilings(const ProductSizes& sizes, bool can_stream, const Gpu& gpu);

std::string to_string(const Tiling& tiling);

}  // namespace envoi::cuda
