#include <algorithm>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/tiling.h"
#include "devices/cuda/generate/weights.h"

namespace envoi::cuda {
namespace {

/// Products of fewer multiplications than this take the same time with any tiling.
constexpr std::int64_t kMinWorkToChoose = 1 << 20;
/// A longer body needs too many registers for several of it to be in flight.
constexpr std::size_t kMaxShortBody = 32;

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
fusion::View weight_matrix(const StepContext& context, const ProductSizes& sizes) {
  fusion::View weights = context.step.operands[1];
  const bool is_matmul = std::holds_alternative<ir::Matmul>(context.anchor());
  weights.dims = {sizes.columns * sizes.sections, sizes.depth};
  weights.strides = is_matmul ? ir::Dims{weights.strides[1], weights.strides[0]}
                              : ir::Dims{weights.strides[0], 1};
  return weights;
}

/// Defines what the RightLoader of kernels/product_loaders.cuh expects.
void write_right(KernelWriter& writer, const StepContext& context, const ProductSizes& sizes) {
  const fusion::Step& step = context.step;
  const bool are_constants =
      std::all_of(step.operands.begin() + 1, step.operands.end(),
                  [&](const fusion::View& part) { return is_constant(context.schedule, part); });
  writer.flag("kRightIsConstant", are_constants);
  write_quantization(writer, step);
  if (is_quantized(step)) {
    return;
  }
  fusion::View weights = weight_matrix(context, sizes);
  writer.operand("right", weights);
  writer.size("kRightColumnPitch", weights.strides[0]);
  writer.size("kRightDepthPitch", weights.strides[1]);
  // A constant's rows are padded with zeros to whole chunks.
  weights.dims[1] = are_constants ? round_up(sizes.depth, 8) : sizes.depth;
  writer.flag("kRightInChunks", is_in_chunks(weights));
}

/// Defines what kernels/product_tiles.cuh expects, after the operands.
void write_tiles(KernelWriter& writer, const StepContext& context, const ProductSizes& sizes,
                 const Tiling& tiling, int width) {
  write_geometry(writer, context);
  writer.size("kColumns", sizes.columns);
  writer.size("kDepth", sizes.depth);
  writer.number("kTileRows", tiling.tile.rows);
  writer.number("kTileColumns", tiling.tile.columns);
  writer.number("kTeamWarpgroups", tiling.tile.warpgroups);
  writer.number("kSteps", tiling.steps);
  writer.number("kStages", tiling.stages);
  writer.number("kWidth", width);
  writer.condition("USES_WGMMA", context.gpu.has_wgmma());
  if (context.gpu.has_wgmma()) {
    write_wgmma(writer, context.step.result.dtype, tiling.tile.columns);
  }
  write_code(writer, "Body", context.step.body, width);
}

Launch tile_kernel(const StepContext& context, const ProductSizes& sizes, const Tiling& tiling) {
  const fusion::Step& step = context.step;
  const bool is_short = step.body.code.size() <= kMaxShortBody;

  KernelWriter writer = context.writer();
  writer.operand("left", step.operands[0]);
  write_right(writer, context, sizes);
  write_tiles(writer, context, sizes, tiling,
              dividing_width(natural_width(step.body), sizes.columns));
  const std::int64_t inputs = step.operands[0].dims.back() / sizes.sections;
  writer.size("kSections", sizes.sections);
  writer.size("kSectionInputs", inputs);
  writer.flag("kWholeDepth", tiling.steps * tiling.splits * kTileDepth == sizes.depth);
  writer.flag("kLeftInChunks", is_in_chunks(step.operands[0]) && inputs % 8 == 0);
  writer.number("kSplits", tiling.splits);
  writer.number("kPendingProducts", context.gpu.has_wgmma() && tiling.stages > 3 ? 1 : 0);
  writer.number("kMaxBatch", is_short ? 8 : 2);
  writer.number("kMaxEarlyItems", is_short ? 4 : 1);
  return writer.finish(ir::op_name(context.anchor()), "product.cuh",
                       {.blocks = tiling.blocks,
                        .threads = tiling.tile.warpgroups * 128,
                        .shared_bytes = tiling.shared_bytes(),
                        .resident_blocks = tiling.resident_blocks,
                        .cluster_blocks = tiling.splits});
}

TensorMap dense_map(const ir::Dims& dims, const ir::Dims& strides, std::vector<std::uint32_t> box) {
  TensorMap map{.dims = {dims.begin(), dims.end()},
                .box = std::move(box),
                .steps = std::vector<std::uint32_t>(dims.size(), 1)};
  for (const std::int64_t stride : strides) {
    map.strides.push_back(stride * 2);
  }
  return map;
}

/// The left operand as [rows, depth], if each window is one pixel of a dense image or it is that
/// already.
std::optional<std::int64_t> row_pitch(const StepContext& context) {
  const fusion::View& input = context.step.operands[0];
  const auto is_plain = [](const Axis& axis) {
    return axis.window == 1 && axis.before == 0 && axis.stride == 1 && axis.input == axis.output;
  };
  if (input.dims.size() > 2 &&
      !(input.is_dense() && std::ranges::all_of(axes_of(context), is_plain))) {
    return std::nullopt;
  }
  return input.strides[input.dims.size() - 2];
}

/// How the copy engine fetches `rows` rows of the left operand, if it can.
std::optional<TensorMap> left_map(const StepContext& context, std::uint32_t rows) {
  const fusion::View& input = context.step.operands[0];
  const std::int64_t channels = input.dims.back();
  if (!is_in_chunks(input) || !std::ranges::is_sorted(input.strides, std::greater()) ||
      std::ranges::count(input.strides, 0) > 0) {
    return std::nullopt;
  }
  if (const auto pitch = row_pitch(context)) {
    return dense_map({channels, context.step.body.rows}, {*pitch}, {kTileDepth, rows});
  }
  if (input.dims.size() != 4 || channels % kTileDepth != 0) {
    return std::nullopt;
  }
  TensorMap map =
      dense_map({channels, input.dims[2], input.dims[1], input.dims[0]},
                {input.strides[2], input.strides[1], input.strides[0]}, {kTileDepth, rows});
  const auto [depth, height, width] = axes_of(context);
  for (const Axis& axis : {width, height}) {
    const std::int64_t upper = (axis.output - 1) * axis.stride - axis.before - (axis.input - 1);
    if (std::max({axis.before, std::abs(upper), axis.window * axis.dilation}) > 127 ||
        axis.stride > 8) {
      return std::nullopt;
    }
    map.lower.push_back(static_cast<int>(-axis.before));
    map.upper.push_back(static_cast<int>(upper));
    map.steps[map.lower.size()] = axis.stride;
  }
  return map;
}

bool can_stream(const StepContext& context, const ProductSizes& sizes) {
  const fusion::View weights = weight_matrix(context, sizes);
  return context.gpu.has_wgmma() && !is_quantized(context.step) && sizes.sections == 1 &&
         sizes.columns % 32 == 0 && sizes.rows < (1 << 30) &&
         context.step.body.code.size() <= kMaxShortBody && is_in_chunks(weights) &&
         weights.strides[0] >= sizes.depth && left_map(context, 1);
}

Launch stream_kernel(const StepContext& context, const ProductSizes& sizes, const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  const fusion::View weights = weight_matrix(context, sizes);
  const std::int64_t pitch = weights.strides[0];
  const TensorMap left = left_map(context, tile.rows).value_or(TensorMap());

  KernelWriter writer = context.writer();
  writer.operand("left", context.step.operands[0]);
  writer.map(left);
  writer.operand("right", weights);
  // Every 32 columns arrive in the order that leaves each thread with 8 neighbouring sums.
  writer.map(dense_map({sizes.depth, 2, 4, 4, sizes.columns / 32},
                       {pitch, 8 * pitch, 2 * pitch, 32 * pitch},
                       {kTileDepth, 2, 4, 4, static_cast<std::uint32_t>(tile.columns / 32)}));
  write_tiles(writer, context, sizes, tiling, 8);
  writer.flag("kFetchesWindows", !left.lower.empty());
  return writer.finish(
      ir::op_name(context.anchor()), "product_stream.cuh",
      {.blocks = tiling.blocks, .threads = 384, .shared_bytes = tiling.shared_bytes()});
}

}  // namespace

Choices product_kernels(const StepContext& context) {
  const fusion::Step& step = context.step;
  const std::int64_t groups = count_groups(context);
  const ProductSizes sizes{.rows = step.body.rows,
                           .columns = step.body.columns / groups,
                           .depth = is_quantized(step)
                                        ? step.operands[0].dims.back()
                                        : ir::product(step.operands[1].dims) / step.body.columns,
                           .sections = groups};
  const bool is_trivial = sizes.rows * step.body.columns * sizes.depth < kMinWorkToChoose;
  Choices choices;
  for (const Tiling& tiling : ranked_tilings(sizes, can_stream(context, sizes), context.gpu)) {
    choices.push_back((tiling.streams ? stream_kernel : tile_kernel)(context, sizes, tiling));
    choices.back().variant = ir::text("depth ", sizes.depth, ", ", to_string(tiling));
    if (is_trivial || choices.size() == context.max_choices) {
      break;
    }
  }
  return choices;
}

Launch float_product_kernel(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const fusion::View& left = context.step.operands[0];
  const auto blocks = [&](int share) {
    return divide_up(body.rows, 16 * share) * divide_up(body.columns, 16 * share);
  };
  int share = 4;
  while (share > 1 && (blocks(share) < context.gpu.multiprocessors || body.rows <= 8 * share)) {
    share /= 2;
  }

  KernelWriter writer = context.writer();
  writer.operand("left", left);
  write_quantization(writer, context.step);
  writer.size("kRows", body.rows);
  writer.size("kColumns", body.columns);
  writer.size("kDepth", left.dims[1]);
  writer.size("kLeftRowPitch", left.strides[0]);
  writer.size("kLeftDepthPitch", left.strides[1]);
  writer.number("kShare", share);
  write_code(writer, "Body", body, 1);
  return writer.finish(ir::op_name(context.anchor()), "product_float.cuh",
                       {.blocks = blocks(share), .threads = 256, .resident_blocks = 2});
}

}  // namespace envoi::cuda
