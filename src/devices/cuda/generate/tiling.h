#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "devices/cuda/gpu.h"
#include "ir/dtype.h"
#include "ir/size.h"

/// The ways to cut a matmul or convolution into the tiles of the tensor-core kernels.
namespace envoi::cuda {

/// Of each row of a tile, which is a step along the depth.
inline constexpr int kRowBytes = 128;

struct GemmSizes {
  ir::Size rows;
  std::int64_t columns;
  std::int64_t depth;
  /// A grouped convolution is so many such products, side by side.
  std::int64_t sections = 1;
  /// The depth is so many runs of a pixel's channels, and TMA starts a step with each.
  std::int64_t taps = 1;
  /// A streamed tile must then have an even number of strips.
  bool has_partners = false;
  /// Otherwise the left operand is gathered element by element.
  bool is_left_in_chunks = true;
  /// Of the right operand in shared memory, as `write_wgmma` takes it.
  DType dtype = DType::BFloat16;

  [[nodiscard]] std::int64_t element_bytes() const {
    return static_cast<std::int64_t>(dtype_size(dtype));
  }
  [[nodiscard]] std::int64_t tile_depth() const { return kRowBytes / element_bytes(); }
  /// Whether each operand is the sum of two TF32 numbers.
  [[nodiscard]] bool is_split() const { return dtype == DType::Float32; }

  /// Whether the weights stay in the L2 cache while all the rows pass.
  [[nodiscard]] bool are_weights_cached() const {
    return columns * depth * element_bytes() <= 8 << 20;
  }
};

struct Tile {
  int rows;
  int columns;
  /// How many sets of 128 threads share the tile.
  int warpgroups;
};

/// Those of kernels/gemm.cuh, gemm_stream.cuh and gemm_shallow.cuh.
enum class Manner : std::uint8_t { Tiled, Streamed, Shallow };

/// Which a product's operands and body allow, besides the first.
struct Manners {
  bool streamed = false;
  bool shallow = false;
};

struct Tiling {
  Tile tile;
  Manner manner = Manner::Tiled;
  /// For split-K.
  int splits = 1;
  std::int64_t steps = 1;
  std::int64_t stages = 1;
  int resident_blocks = 1;

  [[nodiscard]] bool streams() const { return manner == Manner::Streamed; }
};

/// How many neighbouring columns a lane has in a strip of a shallow product.
int count_lane_columns(const GemmSizes& sizes);

std::int64_t shared_bytes(const GemmSizes& sizes, const Tiling& tiling);

/// After so many steps the tensor cores start a new sum, which is then added in float32.
std::int64_t count_run_steps(const GemmSizes& sizes, const Tiling& tiling);

/// The registers that a thread's sums take, with those of a run and of split operands.
int count_held_registers(const GemmSizes& sizes, const Tiling& tiling);

ir::Size count_tiles(const GemmSizes& sizes, const Tile& tile);

ir::Size count_blocks(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu);

/// For literal rows, every tiling that fits the GPU, by its estimated time. For symbolic ones, a
/// few that between them suit any number, each adding less to those before it.
std::vector<Tiling> ranked_tilings(const GemmSizes& sizes, Manners manners, const Gpu& gpu);

std::string to_string(const Tiling& tiling);

}  // namespace envoi::cuda
