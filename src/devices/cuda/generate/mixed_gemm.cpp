#include <algorithm>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"

namespace envoi::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileDepth = 64;
constexpr int kTileColumns = 128;
constexpr int kFewestTileRows = 16;
constexpr int kMostTileRows = 64;
/// Every GPU has so much for one block, and Hopper for two.
constexpr std::int64_t kMostSharedBytes = 96 << 10;
constexpr std::int64_t kLeastStages = 3;
/// One block adds up the splits of a tile, and takes longer the more rows they have between them.
constexpr std::int64_t kMostMergedRows = 512;
constexpr std::int64_t kMostSplits = 16;

/// How a product is divided among the blocks of kernels/gemm_mixed.cuh.
struct Division {
  ir::Size rows;
  std::int64_t columns;
  std::int64_t depth;
  Gpu gpu;
  int tile_rows = kMostTileRows;

  [[nodiscard]] std::int64_t stage_bytes() const {
    return kTileDepth * (tile_rows * sizeof(float) + kTileColumns * sizeof(std::uint16_t));
  }

  /// Two blocks share a multiprocessor if their stages allow it.
  [[nodiscard]] int resident_blocks() const {
    return kLeastStages * stage_bytes() <= gpu.shared_bytes_each(2) ? 2 : 1;
  }

  [[nodiscard]] std::int64_t stages() const {
    return std::min(kMostSharedBytes, gpu.shared_bytes_each(resident_blocks())) / stage_bytes();
  }

  [[nodiscard]] std::int64_t wave() const { return resident_blocks() * gpu.multiprocessors; }

  [[nodiscard]] ir::Size tiles() const {
    return divide_up(rows, tile_rows) * divide_up(columns, kTileColumns);
  }

  /// As many as run at once, and leave each two steps.
  [[nodiscard]] ir::Size splits() const {
    const std::int64_t most =
        std::min({depth / kTileDepth / 2, kMostMergedRows / tile_rows, kMostSplits});
    const ir::Size room = floor_divide(wave(), maximum(tiles(), 1));
    return maximum(minimum(room, most), 1);
  }

  [[nodiscard]] ir::Size blocks() const { return tiles() * splits(); }

  /// Only a single wave of blocks is split.
  [[nodiscard]] ir::Size workspace_bytes() const {
    const std::int64_t tile_bytes = tile_rows * kTileColumns * sizeof(float);
    return splits() == 1 ? 0 : minimum(blocks(), wave()) * tile_bytes;
  }
};

/// The largest tile that fills the GPU, and that the rows fill more than half of.
int best_tile_rows(Division division, std::int64_t rows) {
  division.rows = rows;
  while (division.tile_rows > kFewestTileRows &&
         (2 * rows <= division.tile_rows ||
          2 * division.blocks().value() < division.gpu.multiprocessors)) {
    division.tile_rows /= 2;
  }
  return division.tile_rows;
}

Launch mixed_gemm_kernel(const StepContext& context, Division division, int tile_rows) {
  division.tile_rows = tile_rows;
  const fusion::Step& step = context.step;
  const std::int64_t shared_bytes = division.stages() * division.stage_bytes();
  const int width = std::min(natural_width(step.body), chunk_width(step.operands[0]));

  KernelWriter writer = context.writer();
  writer.operand("left", step.operands[0]);
  writer.operand("weights", step.operands[1]);
  writer.scratch(division.workspace_bytes());
  writer.alias("Element", step.result.dtype);
  writer.alias("Weight", step.operands[1].dtype);
  writer.size("kRows", division.rows);
  writer.size("kColumns", division.columns);
  writer.size("kDepth", division.depth);
  writer.size("kRowPitch", step.operands[0].strides[0]);
  writer.size("kSplits", division.splits());
  writer.number("kTileRows", tile_rows);
  writer.number("kTileColumns", kTileColumns);
  writer.number("kStages", division.stages());
  writer.number("kSharedBytes", shared_bytes);
  writer.number("kWidth", width);
  write_code(writer, "Body", step.body, width);
  Launch launch = writer.finish(ir::op_name(context.anchor()), "gemm_mixed.cuh",
                                {.blocks = division.blocks(),
                                 .threads = kThreads,
                                 .shared_bytes = shared_bytes,
                                 .resident_blocks = division.resident_blocks()});
  launch.variant = ir::text("depth ", division.depth, ", tile ", tile_rows, "x", kTileColumns,
                            narrowing_note(step));
  return launch;
}

}  // namespace

Choices mixed_gemm_kernels(const StepContext& context) {
  const fusion::Step& step = context.step;
  const Division division{.rows = step.body.rows,
                          .columns = step.body.columns.value(),
                          .depth = step.operands[0].dims[1].value(),
                          .gpu = context.gpu};
  if (division.rows.is_literal()) {
    return {mixed_gemm_kernel(context, division, best_tile_rows(division, division.rows.value()))};
  }
  Choices choices;
  for (const int tile_rows : {kMostTileRows, kFewestTileRows, 2 * kFewestTileRows}) {
    choices.push_back(mixed_gemm_kernel(context, division, tile_rows));
    choices.back().cost = [=](const ir::Bindings& bindings) {
      return octaves_between(tile_rows, best_tile_rows(division, division.rows.evaluate(bindings)));
    };
  }
  return choices;
}

}  // namespace envoi::cuda
