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

constexpr auto kStreamedTiles = std::to_array<Tile>({{64, 96, 1},
                                                     {64, 128, 1},
                                                     {64, 160, 1},
                                                     {64, 192, 1},
                                                     {64, 256, 1},
                                                     {128, 64, 1},
                                                     {128, 96, 1},
                                                     {128, 128, 1},
                                                     {256, 64, 1},
                                                     {128, 32, 2},
                                                     {128, 64, 2},
                                                     {128, 96, 2},
                                                     {256, 64, 2},
                                                     {128, 128, 2},
                                                     {128, 160, 2},
                                                     {128, 192, 2},
                                                     {128, 256, 2},
                                                     {256, 128, 2}});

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
}  // namespace streamed

/// A thread has 232 registers in kernels/gemm_stream.cuh, and 255 with those of its loads in
/// kernels/gemm.cuh, or 128 if two blocks of two warpgroups are resident.
constexpr int kMostStreamedRegisters = 192;
constexpr int kMostTiledRegisters = 160;
constexpr int kMostSharingRegisters = 64;

/// Symbolic rows are judged at these, and at each doubling between. None is a multiple of a tile.
constexpr std::int64_t kFewestJudgedRows = 25;
constexpr std::int64_t kMostJudgedRows = 1 << 18;
/// A further tiling must take this share off the mean time.
constexpr double kLeastGain = 0.02;

std::int64_t tiles_in_row(const GemmSizes& sizes, const Tile& tile) {
  return divide_up(sizes.columns, tile.columns) * sizes.sections;
}

double units(const Tile& tile) {
  return tile.rows * tile.columns / 64.0;
}

/// How many times the tensor cores pass over a pair of tiles.
double passes(const GemmSizes& sizes) {
  return sizes.is_split() ? 3 : 1;
}

/// A warpgroup waits for each step of a split product, so only two that share a tile keep the
/// tensor cores busy. In other products, two that take turns are better at narrow tiles.
bool suits_streaming(const GemmSizes& sizes, const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  if (sizes.has_partners && tile.columns % 64 != 0) {
    return false;
  }
  const bool is_cooperative = tile.warpgroups == 2;
  return count_held_registers(sizes, tiling) <= kMostStreamedRegisters &&
         (sizes.is_split() ? is_cooperative : !is_cooperative || tile.columns >= 128);
}

void fit_stages(const GemmSizes& sizes, Tiling& tiling, std::int64_t most, const Gpu& gpu) {
  tiling.stages = most;
  while (tiling.stages > 3 &&
         shared_bytes(sizes, tiling) > gpu.shared_bytes_each(tiling.resident_blocks)) {
    --tiling.stages;
  }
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
  return tiled::kLaunch + waves * (units(tile) * unit + merge) + stalls;
}

double estimate_streamed(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  const std::int64_t tiles = divide_up(sizes.rows.value(), tile.rows) * tiles_in_row(sizes, tile);
  const double load = sizes.are_weights_cached() ? streamed::kLoadRow : streamed::kLoadUncachedRow;
  const auto step = [&](double row) {
    const double wait = sizes.is_split() ? streamed::kSplitRow * tile.rows : 0;
    return wait + std::max(streamed::kMultiplyUnit * passes(sizes) * units(tile),
                           row * (tile.rows + tile.columns));
  };
  const std::int64_t ragged = sizes.depth / sizes.taps % sizes.tile_depth() == 0 ? 0 : sizes.taps;
  const double multiply =
      (tiling.steps - ragged) * step(load) + ragged * step(streamed::kLoadRaggedRow);
  const double epilogue = streamed::kStoreUnit * units(tile) / tile.warpgroups;
  const double period =
      tile.warpgroups == 1 ? std::max(multiply, (multiply + epilogue) / 2) : multiply + epilogue;
  return streamed::kLaunch + multiply + epilogue +
         (divide_up(tiles, gpu.multiprocessors) - 1) * period;
}

std::optional<Tiling> make_tiling(const GemmSizes& sizes, const Tile& tile, int splits,
                                  const Gpu& gpu) {
  const std::int64_t depth_tiles = divide_up(sizes.depth, sizes.tile_depth());
  Tiling tiling{.tile = tile, .splits = splits, .steps = divide_up(depth_tiles, splits)};
  const int registers = count_held_registers(sizes, tiling);
  if (registers > kMostTiledRegisters) {
    return std::nullopt;
  }
  tiling.resident_blocks = tile.warpgroups == 1 || registers <= kMostSharingRegisters ? 2 : 1;
  const bool is_one_wave = count_blocks(sizes, tiling, gpu).value() <= 2 * gpu.multiprocessors;
  if (splits > 1 && (!is_one_wave || (splits - 1) * tiling.steps >= depth_tiles)) {
    return std::nullopt;
  }
  // A single wave of blocks loads all that it can at once, and leaves half of the shared memory for
  // the next kernel to start in. Several waves hide each other's latency.
  fit_stages(sizes, tiling, std::min<std::int64_t>(tiling.steps, is_one_wave ? 16 : 4), gpu);
  if (shared_bytes(sizes, tiling) > gpu.shared_bytes_each(1)) {
    return std::nullopt;
  }
  if (shared_bytes(sizes, tiling) > gpu.shared_bytes_each(2)) {
    tiling.resident_blocks = 1;
  }
  return tiling;
}

std::vector<Tiling> rank_for_literal_rows(const GemmSizes& sizes, bool can_stream, const Gpu& gpu) {
  std::vector<Tiling> tilings;
  for (const Tile& tile : kTiles) {
    for (int splits = 1; splits <= (gpu.has_clusters() ? 8 : 1); splits *= 2) {
      if (const auto tiling = make_tiling(sizes, tile, splits, gpu)) {
        tilings.push_back(*tiling);
      }
    }
  }
  for (const Tile& tile : kStreamedTiles) {
    const std::int64_t steps_per_tap = divide_up(sizes.depth / sizes.taps, sizes.tile_depth());
    Tiling tiling{.tile = tile, .streams = true, .steps = sizes.taps * steps_per_tap};
    if (can_stream && suits_streaming(sizes, tiling)) {
      fit_stages(sizes, tiling, 6, gpu);
      tilings.push_back(tiling);
    }
  }
  std::ranges::stable_sort(
      tilings, {}, [&](const Tiling& tiling) { return estimate_nanoseconds(sizes, tiling, gpu); });
  return tilings;
}

/// Takes, again and again, the tiling that most lowers the mean of each judged size's time over its
/// best.
std::vector<Tiling> rank_for_symbolic_rows(GemmSizes sizes, bool can_stream, const Gpu& gpu) {
  const ir::Interval range = range_of(sizes.rows);
  std::vector<GemmSizes> judged;
  std::vector<Tiling> candidates;
  for (std::int64_t rows = kFewestJudgedRows; rows <= kMostJudgedRows; rows *= 2) {
    const double possible = std::min(std::max<double>(rows, range.low), range.high);
    sizes.rows = static_cast<std::int64_t>(possible);
    if (judged.empty() || judged.back().rows != sizes.rows) {
      judged.push_back(sizes);
      candidates.push_back(rank_for_literal_rows(sizes, can_stream, gpu).front());
    }
  }
  std::vector<Tiling> chosen;
  const auto slowdown_with = [&](const Tiling& added) {
    double sum = 0;
    for (std::size_t rung = 0; rung < judged.size(); ++rung) {
      double least = estimate_nanoseconds(judged[rung], added, gpu);
      for (const Tiling& tiling : chosen) {
        least = std::min(least, estimate_nanoseconds(judged[rung], tiling, gpu));
      }
      sum += least / estimate_nanoseconds(judged[rung], candidates[rung], gpu);
    }
    return sum;
  };
  while (true) {
    const Tiling best = std::ranges::min(candidates, {}, slowdown_with);
    if (!chosen.empty() && slowdown_with(best) > (1 - kLeastGain) * slowdown_with(chosen[0])) {
      return chosen;
    }
    chosen.push_back(best);
  }
}

}  // namespace

std::int64_t shared_bytes(const GemmSizes& sizes, const Tiling& tiling) {
  constexpr std::int64_t kBarrierBytes = 24;
  const Tile& tile = tiling.tile;
  const std::int64_t rows = tile.rows + tile.columns * (sizes.is_split() ? 2 : 1);
  const std::int64_t tiles = tiling.stages * rows * kRowBytes;
  const std::int64_t staged = tile.rows * (tile.columns + 8) * 4;
  if (tiling.streams) {
    return tiles + tiling.stages * kBarrierBytes;
  }
  return tiling.splits > 1 ? tiles + staged : std::max(tiles, staged);
}

std::int64_t count_run_steps(const GemmSizes& sizes, const Tiling& tiling) {
  // They add FP8 products with 14 bits, which over so many steps loses about as much as rounding to
  // bfloat16 does.
  constexpr std::int64_t kLongestFloat8Run = 8;
  const std::int64_t runs =
      sizes.dtype == DType::UInt8 ? divide_up(tiling.steps, kLongestFloat8Run) : 1;
  return divide_up(tiling.steps, runs);
}

int count_held_registers(const GemmSizes& sizes, const Tiling& tiling) {
  // Two parts of a warp's 16 rows of 32 numbers.
  constexpr int kSplitOperand = 32;
  const Tile& tile = tiling.tile;
  const int sums = tile.rows * tile.columns / (128 * tile.warpgroups);
  if (sizes.is_split()) {
    return sums + tile.columns / 2 + kSplitOperand;
  }
  return count_run_steps(sizes, tiling) < tiling.steps ? 2 * sums : sums;
}

ir::Size count_blocks(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const ir::Size tiles = divide_up(sizes.rows, tiling.tile.rows) * tiles_in_row(sizes, tiling.tile);
  return tiling.streams ? minimum(tiles, gpu.multiprocessors) : tiles * tiling.splits;
}

double estimate_nanoseconds(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  return (tiling.streams ? estimate_streamed : estimate_tiled)(sizes, tiling, gpu);
}

std::vector<Tiling> ranked_tilings(const GemmSizes& sizes, bool can_stream, const Gpu& gpu) {
  return sizes.rows.is_literal() ? rank_for_literal_rows(sizes, can_stream, gpu)
                                 : rank_for_symbolic_rows(sizes, can_stream, gpu);
}

std::string to_string(const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  const std::string manner = tiling.streams ? ir::text("streamed by ", tile.warpgroups)
                                            : ir::text("split ", tiling.splits);
  return ir::text("tile ", tile.rows, "x", tile.columns, ", ", manner, ", stages ", tiling.stages);
}

}  // namespace envoi::cuda
