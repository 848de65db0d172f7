#include "devices/cuda/generate/tiling_time.h"

#include <algorithm>

#include "devices/cuda/generate/kernel_writer.h"

// The estimates were fitted to trials on an H200. They only have to rank the tilings well enough
// that the best is among the first few.
namespace envoi::cuda {
namespace {

/// Nanoseconds in kernels/gemm.cuh. A unit is 64 results of a tile, and a step is kRowBytes.
namespace tiled {
constexpr double kLaunch = 1300;
/// A multiprocessor does 4,096 multiply-adds in 1.35 ns at its peak, of which this is 56%.
constexpr double kMultiplyUnit = 2.4;
constexpr double kStoreUnit = 7.6;
/// Split-K passes its sums through the cluster's shared memory.
constexpr double kMerge = 210;
constexpr double kMergeUnit = 13.6;
/// The barrier of a step, which resident blocks hide from each other.
constexpr double kStep = 100;
/// A step whose tiles were not loaded ahead.
constexpr double kLateStep = 70;
/// A row of a step that is gathered element by element, or in chunks from several taps.
constexpr double kGatherRow = 5;
constexpr double kTapsRow = 1;
/// Clusters of four or more blocks leave one multiprocessor in so many idle.
constexpr std::int64_t kOneIdleIn = 11;
}  // namespace tiled

/// The same in kernels/gemm_stream.cuh.
namespace streamed {
constexpr double kLaunch = 3500;
constexpr double kMultiplyUnit = 1.2;
/// A row of 128 bytes from the L2 cache.
constexpr double kLoadRow = 1.1;
/// The same while the weights flow through that cache, and the GPU is at its limit of power.
constexpr double kLoadUncachedRow = 1.45;
/// A row that TMA has to fill with zeros.
constexpr double kLoadRaggedRow = 4.5;
/// A step of a split product waits for its left operand.
constexpr double kSplitRow = 1;
constexpr double kStoreUnit = 10;
/// Split-K, and each unit that it passes to another block.
constexpr double kMerge = 1000;
constexpr double kMergeUnit = 18;
}  // namespace streamed

/// The same in kernels/gemm_shallow.cuh, for a tile of a block.
namespace shallow {
constexpr double kLaunch = 2500;
constexpr double kLoadStep = 60;
constexpr double kGatherStep = 200;
/// For each column.
constexpr double kMultiplyStep = 4;
constexpr double kStore = 2.5;
}  // namespace shallow

double units(const Tile& tile) {
  return tile.rows * tile.columns / 64.0;
}

/// How many times the tensor cores pass over a pair of tiles.
double passes(const GemmSizes& sizes) {
  return sizes.is_split() ? 3 : 1;
}

double gathering_row(const GemmSizes& sizes) {
  if (!sizes.is_left_in_chunks) {
    return tiled::kGatherRow;
  }
  const bool has_short_pixels = sizes.taps > 1 && sizes.depth / sizes.taps < sizes.tile_depth();
  return has_short_pixels ? tiled::kTapsRow : 0;
}

/// How many clusters surely run at once if each block has a multiprocessor to itself. A cluster
/// lies in one GPC. Most of those have 16 to 18 multiprocessors, but chips differ.
std::int64_t count_resident_clusters(int splits, const Gpu& gpu) {
  constexpr std::int64_t kFewestInGpc = 16;
  constexpr std::int64_t kMostInGpc = 18;
  return splits == 2 ? gpu.multiprocessors / 2
                     : std::max<std::int64_t>(gpu.multiprocessors / kMostInGpc, 1) *
                           (kFewestInGpc / splits);
}

double estimate_tiled(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  const std::int64_t idle = tiling.splits < 4 ? 0 : gpu.multiprocessors / tiled::kOneIdleIn;
  const std::int64_t waves =
      divide_up(count_blocks(sizes, tiling, gpu).value(), gpu.multiprocessors - idle);
  const double filled = std::min<double>(tile.rows, sizes.rows.value()) / tile.rows;
  const double merge = tiling.splits > 1 ? tiled::kMerge + tiled::kMergeUnit * units(tile) : 0;
  const double unit = tiled::kMultiplyUnit * passes(sizes) * tiling.steps +
                      tiled::kStoreUnit * filled / tiling.splits;
  const double stalls =
      tiled::kStep * passes(sizes) * tiling.steps * divide_up(waves, tiling.resident_blocks) +
      tiled::kLateStep * (tiling.steps - tiling.stages);
  const double gather = gathering_row(sizes) * tile.rows * tiling.steps;
  return tiled::kLaunch + waves * (units(tile) * unit + merge + gather) + stalls;
}

double estimate_streamed(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  const std::int64_t tiles = count_tiles(sizes, tile).value();
  const double load = sizes.are_weights_cached() ? streamed::kLoadRow : streamed::kLoadUncachedRow;
  const auto step = [&](double row) {
    const double wait = sizes.is_split() ? streamed::kSplitRow * tile.rows : 0;
    return wait + std::max(streamed::kMultiplyUnit * passes(sizes) * units(tile),
                           row * (tile.rows + tile.columns));
  };
  const std::int64_t ragged =
      sizes.depth / sizes.taps % sizes.tile_depth() == 0 ? 0 : divide_up(sizes.taps, tiling.splits);
  const double multiply =
      (tiling.steps - ragged) * step(load) + ragged * step(streamed::kLoadRaggedRow);
  const double epilogue = streamed::kStoreUnit * units(tile) / tile.warpgroups;
  if (tiling.splits > 1) {
    // Each block has one tile, so the last, whose rows TMA may have to fill, sets the time.
    const std::int64_t missing = round_up(sizes.rows.value(), tile.rows) - sizes.rows.value();
    const double filling = tiling.steps * missing * (streamed::kLoadRaggedRow - load);
    const double passed = units(tile) - units(tile) / tiling.splits;
    const double merge = streamed::kMerge + streamed::kMergeUnit * passed;
    const std::int64_t waves = divide_up(tiles, count_resident_clusters(tiling.splits, gpu));
    return streamed::kLaunch + waves * (multiply + filling + merge + epilogue / tiling.splits);
  }
  const double period =
      tile.warpgroups == 1 ? std::max(multiply, (multiply + epilogue) / 2) : multiply + epilogue;
  return streamed::kLaunch + multiply + epilogue +
         (divide_up(tiles, gpu.multiprocessors) - 1) * period;
}

double estimate_shallow(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const double load = sizes.is_left_in_chunks ? shallow::kLoadStep : shallow::kGatherStep;
  const double column = shallow::kMultiplyStep * tiling.steps + shallow::kStore;
  const double tile = load * tiling.steps + column * tiling.tile.columns;
  // A block that has a multiprocessor to itself is hardly quicker than one of several.
  const std::int64_t tiles =
      divide_up(count_tiles(sizes, tiling.tile).value(), gpu.multiprocessors);
  return shallow::kLaunch + tile * (tiles + 2);
}

}  // namespace

double estimate_nanoseconds(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  if (tiling.manner == Manner::Shallow) {
    return estimate_shallow(sizes, tiling, gpu);
  }
  return (tiling.streams() ? estimate_streamed : estimate_tiled)(sizes, tiling, gpu);
}

}  // namespace envoi::cuda
