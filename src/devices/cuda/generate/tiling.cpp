#include "devices/cuda/generate/tiling.h"

#include <algorithm>
#include <array>
#include <optional>

#include "devices/cuda/generate/kernel_writer.h"

// The estimates were fitted to trials on an H200. They only have to rank the tilings well enough
// that the best is among the first few.
namespace envoi::cuda {
namespace {

constexpr auto kTiles = std::to_array<Tile>({{64, 16, 1},
                                             {64, 32, 1},
                                             {64, 48, 1},
                                             {64, 64, 1},
                                             {64, 96, 1},
                                             {64, 128, 1},
                                             {128, 32, 2},
                                             {128, 64, 2},
                                             {128, 96, 2},
                                             {128, 128, 2},
                                             {128, 192, 2},
                                             {128, 256, 2},
                                             {256, 64, 2},
                                             {256, 128, 2}});

constexpr auto kStreamedTiles = std::to_array<Tile>({{64, 128, 1},
                                                     {64, 192, 1},
                                                     {64, 256, 1},
                                                     {128, 64, 1},
                                                     {128, 96, 1},
                                                     {128, 128, 1},
                                                     {256, 64, 1},
                                                     {128, 128, 2},
                                                     {128, 192, 2},
                                                     {128, 256, 2},
                                                     {256, 128, 2}});

std::int64_t tile_count(const ProductSizes& sizes, const Tile& tile) {
  return divide_up(sizes.rows, tile.rows) * divide_up(sizes.columns, tile.columns) * sizes.sections;
}

/// In units of 64 results.
double area(const Tile& tile) {
  return tile.rows * tile.columns / 64.0;
}

void fit_stages(Tiling& tiling, std::int64_t most, const Gpu& gpu) {
  tiling.stages = most;
  while (tiling.stages > 3 &&
         tiling.shared_bytes() > gpu.shared_bytes_each(tiling.resident_blocks)) {
    --tiling.stages;
  }
}

double estimate(const ProductSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  // Large clusters cannot fill every multiprocessor.
  const std::int64_t usable =
      gpu.multiprocessors - (tiling.splits < 4 ? 0 : gpu.multiprocessors / 11);
  const std::int64_t waves = divide_up(tiling.blocks, usable);
  const double filled = std::min<double>(tile.rows, sizes.rows) / tile.rows;
  const double merge = tiling.splits > 1 ? 210 + 13.6 * area(tile) : 0;
  const double block = area(tile) * (2.4 * tiling.steps + 7.6 * filled / tiling.splits) + merge;
  const double stalls = 100 * tiling.steps * divide_up(waves, tiling.resident_blocks) +
                        70 * (tiling.steps - tiling.stages);
  return 1300 + waves * block + stalls;
}

std::optional<Tiling> make_tiling(const ProductSizes& sizes, const Tile& tile, int splits,
                                  const Gpu& gpu) {
  const std::int64_t depth_tiles = divide_up(sizes.depth, kTileDepth);
  Tiling tiling{.tile = tile,
                .splits = splits,
                .blocks = tile_count(sizes, tile) * splits,
                .steps = divide_up(depth_tiles, splits),
                .resident_blocks = area(tile) <= 128 * tile.warpgroups ? 2 : 1};
  const bool is_one_wave = tiling.blocks <= 2 * gpu.multiprocessors;
  if (splits > 1 && (!is_one_wave || (splits - 1) * tiling.steps >= depth_tiles)) {
    return std::nullopt;
  }
  // A single wave of blocks loads all that it can at once, and leaves half of the shared memory for
  // the next kernel to start in. Several waves hide each other's latency.
  fit_stages(tiling, std::min<std::int64_t>(tiling.steps, is_one_wave ? 16 : 4), gpu);
  if (tiling.shared_bytes() > gpu.shared_bytes_each(1)) {
    return std::nullopt;
  }
  if (tiling.shared_bytes() > gpu.shared_bytes_each(2)) {
    tiling.resident_blocks = 1;
  }
  tiling.nanoseconds = estimate(sizes, tiling, gpu);
  return tiling;
}

Tiling make_streamed_tiling(const ProductSizes& sizes, const Tile& tile, const Gpu& gpu) {
  const std::int64_t tiles = tile_count(sizes, tile);
  Tiling tiling{.tile = tile,
                .streams = true,
                .blocks = std::min(tiles, gpu.multiprocessors),
                .steps = divide_up(sizes.depth, kTileDepth)};
  fit_stages(tiling, 6, gpu);
  const double multiply =
      tiling.steps * std::max(1.2 * area(tile), 1.1 * (tile.rows + tile.columns));
  const double epilogue = 10 * area(tile) / tile.warpgroups;
  const double period =
      tile.warpgroups == 1 ? std::max(multiply, (multiply + epilogue) / 2) : multiply + epilogue;
  tiling.nanoseconds = 3500 + multiply + epilogue + (divide_up(tiles, tiling.blocks) - 1) * period;
  return tiling;
}

}  // namespace

std::int64_t Tiling::shared_bytes() const {
  const std::int64_t tiles = stages * (tile.rows + tile.columns) * kTileDepth * 2;
  const std::int64_t staged = tile.rows * (tile.columns + 8) * 4;
  if (streams) {
    return tiles + stages * 16;
  }
  return splits > 1 ? tiles + staged : std::max(tiles, staged);
}

std::vector<Tiling> ranked_tilings(const ProductSizes& sizes, bool can_stream, const Gpu& gpu) {
  std::vector<Tiling> tilings;
  for (const Tile& tile : kTiles) {
    for (int splits = 1; splits <= (gpu.has_clusters() ? 8 : 1); splits *= 2) {
      if (const auto tiling = make_tiling(sizes, tile, splits, gpu)) {
        tilings.push_back(*tiling);
      }
    }
  }
  for (const Tile& tile : kStreamedTiles) {
    if (can_stream) {
      tilings.push_back(make_streamed_tiling(sizes, tile, gpu));
    }
  }
  std::ranges::stable_sort(tilings, {}, &Tiling::nanoseconds);
  return tilings;
}

std::string to_string(const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  const std::string manner = tiling.streams ? ir::text("streamed by ", tile.warpgroups)
                                            : ir::text("split ", tiling.splits);
  return ir::text("tile ", tile.rows, "x", tile.columns, ", ", manner, ", stages ", tiling.stages);
}

}  // namespace envoi::cuda
