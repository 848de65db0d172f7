#include <algorithm>
#include <array>
#include <cmath>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr std::int64_t kTileDepth = 64;
constexpr std::int64_t kRowBytes = 128;
/// Products of fewer multiplications than this take the same time with any tiling.
constexpr std::int64_t kMinWorkToChoose = 1 << 20;

struct Problem {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
};

struct Tile {
  int rows;
  int columns;
  int threads;

  [[nodiscard]] int sums_per_thread() const { return rows * columns / threads; }
  [[nodiscard]] std::int64_t stage_bytes() const { return (rows + columns) * kRowBytes; }
  [[nodiscard]] std::int64_t staged_bytes() const { return rows * (columns + 8) * 4; }
};

constexpr std::array<Tile, 14> kTiles = {{{64, 16, 128},
                                          {64, 32, 128},
                                          {64, 48, 128},
                                          {64, 64, 128},
                                          {64, 96, 128},
                                          {64, 128, 128},
                                          {128, 32, 256},
                                          {128, 64, 256},
                                          {128, 96, 256},
                                          {128, 128, 256},
                                          {128, 192, 256},
                                          {128, 256, 256},
                                          {256, 64, 256},
                                          {256, 128, 256}}};

struct Tiling {
  Tile tile;
  int splits = 1;
  std::int64_t blocks = 1;
  std::int64_t steps = 1;
  std::int64_t stages = 1;
  int resident_blocks = 1;
  double cycles = 0;

  [[nodiscard]] std::int64_t shared_bytes() const {
    const std::int64_t tiles = stages * tile.stage_bytes();
    return splits > 1 ? tiles + tile.staged_bytes() : std::max(tiles, tile.staged_bytes());
  }
};

/// A rough time, which only has to rank the tilings well enough that the best is among the first.
double estimate_cycles(const Problem& problem, const Tiling& tiling, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  const double rows = std::min<double>(tile.rows, problem.rows);
  const double multiply = tile.rows * tile.columns / 32.0;
  const double load = (rows + 0.7 * tile.columns) * kRowBytes / 44;
  const double step = std::max(multiply, load) + 60;
  const double epilogue = rows * tile.columns / tiling.splits / 8;
  const double merge = tiling.splits > 1 ? 500 + tile.rows * tile.columns / 8.0 : 0;
  const double alone = tiling.resident_blocks == 1 ? epilogue + 1000 : 100;
  return divide_up(tiling.blocks, gpu.multiprocessors) *
         (tiling.steps * step + epilogue + merge + alone);
}

std::optional<Tiling> make_tiling(const Problem& problem, const Tile& tile, int splits,
                                  const Gpu& gpu) {
  const std::int64_t depth_tiles = divide_up(problem.depth, kTileDepth);
  Tiling tiling{.tile = tile,
                .splits = splits,
                .blocks = divide_up(problem.rows, tile.rows) *
                          divide_up(problem.columns, tile.columns) * splits,
                .steps = divide_up(depth_tiles, splits),
                .resident_blocks = tile.sums_per_thread() <= 64 ? 2 : 1};
  const bool has_idle_split = (splits - 1) * tiling.steps >= depth_tiles;
  if (splits > 1 && (has_idle_split || tiling.blocks > 2 * gpu.multiprocessors)) {
    return std::nullopt;
  }
  // A single wave of blocks loads all that it can at once, and leaves half of the shared memory for
  // the next kernel to start in. Several waves hide each other's latency.
  const bool is_one_wave = tiling.blocks <= 2 * gpu.multiprocessors;
  tiling.stages = std::min<std::int64_t>(tiling.steps, is_one_wave ? 16 : 4);
  while (tiling.stages > 3 &&
         tiling.shared_bytes() > gpu.shared_bytes_each(tiling.resident_blocks)) {
    --tiling.stages;
  }
  if (tiling.shared_bytes() > gpu.shared_bytes_each(1)) {
    return std::nullopt;
  }
  if (tiling.shared_bytes() > gpu.shared_bytes_each(2)) {
    tiling.resident_blocks = 1;
  }
  tiling.cycles = estimate_cycles(problem, tiling, gpu);
  return tiling;
}

std::vector<Tiling> ranked_tilings(const Problem& problem, const Gpu& gpu) {
  std::vector<Tiling> tilings;
  for (const Tile& tile : kTiles) {
    for (int splits = 1; splits <= (gpu.has_clusters() ? 8 : 1); splits *= 2) {
      if (const auto tiling = make_tiling(problem, tile, splits, gpu)) {
        tilings.push_back(*tiling);
      }
    }
  }
  std::ranges::stable_sort(tilings, {}, &Tiling::cycles);
  return tilings;
}

/// The instruction names each of its sums, so its text depends on the width of the tile.
void write_wgmma(KernelWriter& writer, DType dtype, int columns) {
  const int count = columns / 2;
  std::string placeholders;
  std::string operands;
  for (int i = 0; i < count; ++i) {
    placeholders += ir::text(i == 0 ? "%" : ", %", i);
    operands += ir::text(i == 0 ? "" : ", ", "\"+f\"(sums[", i, "])");
  }
  const std::string_view type = dtype == DType::Float16 ? ".f16" : ".bf16";
  writer.line("INLINE void wgmma(float (&sums)[", count, "], uint64 left, uint64 right) {");
  writer.line("  asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32", type, type,
              " {", placeholders, "}, %", count, ", %", count + 1, ", 1, 1, 1, 0, 0;\"");
  writer.line("    : ", operands, R"( : "l"(left), "l"(right) : "memory");)", "\n}");
}

/// The right operand as [columns, depth].
fusion::View weight_matrix(const StepContext& context, const Problem& problem) {
  fusion::View weights = context.step.operands[1];
  const bool is_matmul = std::holds_alternative<ir::Matmul>(context.anchor());
  weights.dims = {problem.columns, problem.depth};
  weights.strides = is_matmul ? ir::Dims{weights.strides[1], weights.strides[0]}
                              : ir::Dims{weights.strides[0], 1};
  return weights;
}

Launch product_kernel(const StepContext& context, const Problem& problem, const Tiling& tiling) {
  const fusion::Step& step = context.step;
  const Tile& tile = tiling.tile;
  const fusion::View weights = weight_matrix(context, problem);
  const bool is_constant =
      context.schedule.buffers[weights.buffer].kind == fusion::Buffer::Kind::Constant;
  // A constant's rows are padded with zeros to whole chunks.
  fusion::View padded = weights;
  padded.dims[1] = is_constant ? round_up(problem.depth, 8) : problem.depth;
  const int width = natural_width(step.body);

  KernelWriter writer = context.writer();
  writer.operand("left", step.operands[0]);
  writer.operand("right", weights);
  write_geometry(writer, context);
  writer.size("kColumns", problem.columns);
  writer.size("kDepth", problem.depth);
  writer.flag("kWholeDepth", tiling.steps * tiling.splits * kTileDepth == problem.depth);
  writer.flag("kLeftInChunks", is_in_chunks(step.operands[0]));
  writer.flag("kRightInChunks", is_in_chunks(padded));
  writer.flag("kRightIsConstant", is_constant);
  writer.size("kRightColumnPitch", weights.strides[0]);
  writer.size("kRightDepthPitch", weights.strides[1]);
  writer.number("kTileRows", tile.rows);
  writer.number("kTileColumns", tile.columns);
  writer.number("kSplits", tiling.splits);
  writer.number("kSteps", tiling.steps);
  writer.number("kStages", tiling.stages);
  writer.number("kPendingProducts", context.gpu.has_wgmma() && tiling.stages > 3 ? 1 : 0);
  writer.number("kWidth", width);
  writer.number("kMaxBatch", step.body.code.size() > 32 ? 2 : 8);
  writer.number("kMaxEarlyItems", step.body.code.size() > 32 ? 1 : 4);
  writer.line("#define USES_WGMMA ", context.gpu.has_wgmma() ? 1 : 0);
  if (context.gpu.has_wgmma()) {
    write_wgmma(writer, weights.dtype, tile.columns);
  }
  write_code(writer, "Body", step.body, width);

  Launch launch = writer.finish(ir::op_name(context.anchor()), "product.cuh",
                                {.blocks = tiling.blocks,
                                 .threads = tile.threads,
                                 .shared_bytes = tiling.shared_bytes(),
                                 .resident_blocks = tiling.resident_blocks,
                                 .cluster_blocks = tiling.splits});
  launch.variant = ir::text("depth ", problem.depth, ", tile ", tile.rows, "x", tile.columns,
                            ", split ", tiling.splits, ", stages ", tiling.stages);
  return launch;
}

}  // namespace

Choices product_kernels(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const Problem problem{.rows = body.rows,
                        .columns = body.columns,
                        .depth = ir::product(context.step.operands[1].dims) / body.columns};
  const bool is_trivial = problem.rows * problem.columns * problem.depth < kMinWorkToChoose;
  Choices choices;
  for (const Tiling& tiling : ranked_tilings(problem, context.gpu)) {
    choices.push_back(product_kernel(context, problem, tiling));
    if (is_trivial || choices.size() == context.max_choices) {
      break;
    }
  }
  return choices;
}

}  // namespace envoi::cuda
