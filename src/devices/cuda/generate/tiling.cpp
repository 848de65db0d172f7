#include "devices/cuda/generate/tiling.h"

#include <algorithm>
#include <array>
#include <optional>

#include "devices/cuda/generate/kernel_writer.h"
#include "devices/cuda/generate/tiling_time.h"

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

/// A thread of kernels/gemm_shallow.cuh has a row, and holds the whole depth in its registers.
namespace shallow {
constexpr int kTileRows = 128;
constexpr std::int64_t kStepDepth = 32;
constexpr std::int64_t kStepRegisters = 16;
constexpr std::int64_t kOtherRegisters = 72;
/// With fewer blocks on a multiprocessor, too few loads are in flight.
constexpr int kFewestResident = 3;
}  // namespace shallow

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

/// A warpgroup waits for each step of a split product, so only two that share a tile keep the
/// tensor cores busy. In other products, two that take turns are better at narrow tiles.
bool suits_streaming(const GemmSizes& sizes, const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  if (sizes.has_partners && tile.columns % 64 != 0) {
    return false;
  }
  const bool is_cooperative = tile.warpgroups == 2;
  if (tiling.splits > 1 && (!is_cooperative || sizes.is_split())) {
    return false;
  }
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

std::optional<Tiling> make_shallow_tiling(const GemmSizes& sizes, const Gpu& gpu) {
  constexpr std::int64_t kMultiprocessorRegisters = 1 << 16;
  const std::int64_t steps = divide_up(sizes.depth, shallow::kStepDepth);
  const std::int64_t registers = shallow::kOtherRegisters + steps * shallow::kStepRegisters;
  const std::int64_t columns = round_up(sizes.columns, std::int64_t{4} * count_lane_columns(sizes));
  if (columns * sizes.depth > gpu.shared_bytes) {
    return std::nullopt;
  }
  Tiling tiling{.tile = {shallow::kTileRows, static_cast<int>(columns), 1},
                .manner = Manner::Shallow,
                .steps = steps};
  tiling.resident_blocks =
      static_cast<int>(kMultiprocessorRegisters / shallow::kTileRows / registers);
  for (; tiling.resident_blocks >= shallow::kFewestResident; --tiling.resident_blocks) {
    if (shared_bytes(sizes, tiling) <= gpu.shared_bytes_each(tiling.resident_blocks)) {
      return tiling;
    }
  }
  return std::nullopt;
}

std::optional<Tiling> make_streamed_tiling(const GemmSizes& sizes, const Tile& tile, int splits,
                                           const Gpu& gpu) {
  const std::int64_t steps = sizes.taps * divide_up(sizes.depth / sizes.taps, sizes.tile_depth());
  Tiling tiling{
      .tile = tile, .manner = Manner::Streamed, .splits = splits, .steps = steps / splits};
  const bool is_one_wave = count_blocks(sizes, tiling, gpu).value() <= gpu.multiprocessors;
  if (steps % splits != 0 || !is_one_wave || !suits_streaming(sizes, tiling)) {
    return std::nullopt;
  }
  fit_stages(sizes, tiling, 6, gpu);
  return tiling;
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

std::vector<Tiling> rank_for_literal_rows(const GemmSizes& sizes, Manners manners, const Gpu& gpu) {
  std::vector<Tiling> tilings;
  const auto add = [&](const std::optional<Tiling>& tiling) {
    if (tiling) {
      tilings.push_back(*tiling);
    }
  };
  for (const Tile& tile : kTiles) {
    for (int splits = 1; splits <= (gpu.has_clusters() ? 8 : 1); splits *= 2) {
      add(make_tiling(sizes, tile, splits, gpu));
    }
  }
  if (manners.streamed) {
    for (const Tile& tile : kStreamedTiles) {
      for (const int splits : {1, 2, 3, 4, 5, 6, 8}) {
        add(make_streamed_tiling(sizes, tile, splits, gpu));
      }
    }
  }
  if (manners.shallow) {
    add(make_shallow_tiling(sizes, gpu));
  }
  std::ranges::stable_sort(
      tilings, {}, [&](const Tiling& tiling) { return estimate_nanoseconds(sizes, tiling, gpu); });
  return tilings;
}

/// Takes, again and again, the tiling that most lowers the mean of each judged size's time over its
/// best.
std::vector<Tiling> rank_for_symbolic_rows(GemmSizes sizes, Manners manners, const Gpu& gpu) {
  const ir::Interval range = range_of(sizes.rows);
  std::vector<GemmSizes> judged;
  std::vector<Tiling> candidates;
  for (std::int64_t rows = kFewestJudgedRows; rows <= kMostJudgedRows; rows *= 2) {
    const double possible = std::min(std::max<double>(rows, range.low), range.high);
    sizes.rows = static_cast<std::int64_t>(possible);
    if (judged.empty() || judged.back().rows != sizes.rows) {
      judged.push_back(sizes);
      candidates.push_back(rank_for_literal_rows(sizes, manners, gpu).front());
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
  // Where an element lies in a window.
  constexpr std::int64_t kPlaceBytes = 16;
  const Tile& tile = tiling.tile;
  if (tiling.manner == Manner::Shallow) {
    const std::int64_t depth = tiling.steps * shallow::kStepDepth;
    const std::int64_t places = sizes.is_left_in_chunks ? depth / 8 : depth;
    return tile.columns * depth * sizes.element_bytes() + places * kPlaceBytes;
  }
  const std::int64_t rows = tile.rows + tile.columns * (sizes.is_split() ? 2 : 1);
  const std::int64_t tiles = tiling.stages * rows * kRowBytes;
  const std::int64_t staged = tile.rows * (tile.columns + 8) * 4;
  if (tiling.streams()) {
    return tiles + tiling.stages * kBarrierBytes;
  }
  return tiling.splits > 1 ? tiles + staged : std::max(tiles, staged);
}

int count_lane_columns(const GemmSizes& sizes) {
  return power_of_two(divide_up(sizes.columns, 4), 2, 8);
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

ir::Size count_tiles(const GemmSizes& sizes, const Tile& tile) {
  return divide_up(sizes.rows, tile.rows) * divide_up(sizes.columns, tile.columns) * sizes.sections;
}

ir::Size count_blocks(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu) {
  const ir::Size tiles = count_tiles(sizes, tiling.tile);
  const bool is_persistent = tiling.manner != Manner::Tiled && tiling.splits == 1;
  return is_persistent ? minimum(tiles, gpu.multiprocessors * tiling.resident_blocks)
                       : tiles * tiling.splits;
}

std::vector<Tiling> ranked_tilings(const GemmSizes& sizes, Manners manners, const Gpu& gpu) {
  return sizes.rows.is_literal() ? rank_for_literal_rows(sizes, manners, gpu)
                                 : rank_for_symbolic_rows(sizes, manners, gpu);
}

std::string to_string(const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  std::string text = ir::text("tile ", tile.rows, "x", tile.columns);
  if (tiling.manner == Manner::Shallow) {
    return text + ", shallow";
  }
  if (tiling.streams()) {
    text += ir::text(", streamed by ", tile.warpgroups);
  }
  if (!tiling.streams() || tiling.splits > 1) {
    text += ir::text(", split ", tiling.splits);
  }
  return ir::text(text, ", stages ", tiling.stages);
}

}  // namespace envoi::cuda
