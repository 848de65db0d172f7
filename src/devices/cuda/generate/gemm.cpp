#include <algorithm>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/followers.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/tiling.h"
#include "devices/cuda/generate/tiling_time.h"
#include "devices/cuda/generate/weights.h"
#include "devices/cuda/generate/wgmma.h"

namespace envoi::cuda {
namespace {

/// Products of fewer multiplications than this take the same time with any tiling.
constexpr std::int64_t kMinWorkToChoose = 1 << 20;
/// A longer body needs too many registers for several of it to be in flight.
constexpr std::size_t kMaxShortBody = 32;
/// Limits of TMA: on the corners and steps of windows in two dimensions, and on a coordinate.
constexpr std::int64_t kMaxIm2colReach = 127;
constexpr std::int64_t kMaxIm2colStride = 8;
constexpr std::int64_t kMaxStreamedRows = (1 << 30) - 1;

/// The right operand as [columns, depth].
fusion::View weight_matrix(const StepContext& context, const GemmSizes& sizes) {
  fusion::View weights = context.step.operands[1];
  const bool is_matmul = std::holds_alternative<ir::Matmul>(context.anchor());
  weights.dims = {sizes.columns * sizes.sections, sizes.depth};
  weights.strides = is_matmul ? ir::Shape{weights.strides[1], weights.strides[0]}
                              : ir::Shape{weights.strides[is_gathered(context.step) ? 1 : 0], 1};
  return weights;
}

std::int64_t count_section_inputs(const fusion::Step& step, std::int64_t sections) {
  return step.operands[0].dims.back().value() / sections;
}

bool has_left_in_chunks(const fusion::Step& step, std::int64_t sections) {
  const fusion::View& left = step.operands[0];
  return is_in_chunks(left) && count_section_inputs(step, sections) % chunk_width(left) == 0;
}

/// Defines where the weights lie, and gives them.
fusion::View write_weights(KernelWriter& writer, const StepContext& context,
                           const GemmSizes& sizes) {
  const fusion::View weights = weight_matrix(context, sizes);
  writer.operand("weights", weights);
  writer.size("kRightColumnPitch", weights.strides[0]);
  writer.size("kRightDepthPitch", weights.strides[1]);
  return weights;
}

bool has_constant_weights(const StepContext& context) {
  const fusion::Step& step = context.step;
  return !is_gathered(step) &&
         std::all_of(step.operands.begin() + 1, step.operands.end(),
                     [&](const fusion::View& part) { return is_constant(context.schedule, part); });
}

bool has_weights_in_chunks(const StepContext& context, const GemmSizes& sizes) {
  fusion::View weights = weight_matrix(context, sizes);
  // A constant's rows are padded with zeros to whole chunks.
  if (has_constant_weights(context)) {
    weights.dims[1] = round_up(sizes.depth, chunk_width(weights));
  }
  return is_in_chunks(weights);
}

/// Defines what the RightLoader of kernels/gemm_loaders.cuh expects.
void write_right(KernelWriter& writer, const StepContext& context, const GemmSizes& sizes) {
  const fusion::Step& step = context.step;
  writer.flag("kRightIsConstant", has_constant_weights(context));
  write_quantization(writer, step);
  write_experts(writer, step, true);
  if (is_quantized(step)) {
    return;
  }
  write_weights(writer, context, sizes);
  writer.flag("kRightInChunks", has_weights_in_chunks(context, sizes));
}

/// Defines how two tiles are multiplied and summed.
void write_arithmetic(KernelWriter& writer, const GemmSizes& sizes, const Tiling& tiling) {
  writer.alias("Sum", sizes.dtype == DType::Int8 ? DType::Int32 : DType::Float32);
  writer.number("kRunSteps", count_run_steps(sizes, tiling));
  writer.condition("IS_SPLIT", sizes.is_split());
  writer.condition("USES_WGMMA", writer.gpu().has_wgmma());
  const auto write_product = [&](std::string_view name, WgmmaForm form) {
    write_wgmma(writer, name, form, sizes.dtype, tiling.tile.columns);
  };
  if (sizes.is_split()) {
    write_product("first_wgmma", WgmmaForm::ReplaceFromRegisters);
    write_product("wgmma", WgmmaForm::AddFromRegisters);
  } else if (writer.gpu().has_wgmma()) {
    write_product("wgmma", WgmmaForm::Add);
  }
}

/// Defines what kernels/gemm_tiles.cuh expects, after the operands.
void write_tiles(KernelWriter& writer, const StepContext& context, const GemmSizes& sizes,
                 const Tiling& tiling, const Followers& followers, int width) {
  write_geometry(writer, context);
  writer.size("kColumns", sizes.columns);
  writer.size("kDepth", sizes.depth);
  writer.flag("kRaggedRows",
              is_gathered(context.step) || !is_multiple(sizes.rows, tiling.tile.rows));
  writer.number("kTileRows", tiling.tile.rows);
  writer.number("kTileColumns", tiling.tile.columns);
  writer.number("kTeamWarpgroups", tiling.tile.warpgroups);
  writer.number("kSteps", tiling.steps);
  writer.number("kStages", tiling.stages);
  writer.number("kSplits", tiling.splits);
  writer.number("kWidth", width);
  writer.size("kUnbrokenDepth", tiling.streams() ? sizes.depth / sizes.taps : sizes.depth);
  writer.size("kSectionInputs", count_section_inputs(context.step, sizes.sections));
  write_arithmetic(writer, sizes, tiling);
  write_code(writer, "Body", followers.body(), width);
  followers.write(writer, width);
}

Launch tile_kernel(const StepContext& context, const GemmSizes& sizes, const Tiling& tiling,
                   const Followers& followers) {
  const fusion::Step& step = context.step;
  const bool is_short = step.body.code.size() <= kMaxShortBody && followers.empty();

  KernelWriter writer = context.writer();
  writer.operand("left", step.operands[0]);
  write_right(writer, context, sizes);
  write_tiles(
      writer, context, sizes, tiling, followers,
      followers.empty() ? dividing_width(natural_width(step.body), sizes.columns) : kFollowerWidth);
  writer.size("kSections", sizes.sections);
  writer.flag("kWholeDepth", tiling.steps * tiling.splits * sizes.tile_depth() == sizes.depth);
  writer.flag("kLeftInChunks", sizes.is_left_in_chunks);
  const bool is_asynchronous = context.gpu.has_wgmma() && !sizes.is_split();
  writer.number("kPendingProducts", is_asynchronous && tiling.stages > 3 ? 1 : 0);
  writer.number("kMaxBatch", is_short ? 8 : 2);
  writer.number("kMaxEarlyItems", is_short ? 4 : 1 + static_cast<int>(!followers.empty()));
  const ir::Size blocks = is_gathered(step) ? count_row_tiles(step, tiling.tile.rows) *
                                                  divide_up(sizes.columns, tiling.tile.columns)
                                            : count_blocks(sizes, tiling, context.gpu);
  return writer.finish(ir::op_name(context.anchor()), "gemm.cuh",
                       {.blocks = blocks,
                        .threads = tiling.tile.warpgroups * 128,
                        .shared_bytes = shared_bytes(sizes, tiling),
                        .resident_blocks = tiling.resident_blocks,
                        .cluster_blocks = tiling.splits});
}

/// The box is one row of a tile along the innermost axis, and `outer_box` along the others.
TensorMap dense_map(DType dtype, const ir::Shape& dims, const ir::Shape& strides,
                    std::vector<std::uint32_t> outer_box) {
  TensorMap map{.dims = dims,
                .box = std::move(outer_box),
                .steps = std::vector<std::uint32_t>(dims.size(), 1),
                .element_bytes = dtype_size(dtype)};
  map.box.insert(map.box.begin(), kRowBytes / map.element_bytes);
  for (const ir::Size& stride : strides) {
    map.strides.push_back(stride * static_cast<std::int64_t>(map.element_bytes));
  }
  return map;
}

/// The pitch of the left operand as [rows, depth], if each window is one pixel and they are evenly
/// spaced, or it is that already.
std::optional<ir::Size> row_pitch(const StepContext& context) {
  fusion::View pixels = context.step.operands[0];
  pixels.dims.pop_back();
  pixels.strides.pop_back();
  ir::Size pitch = pixels.strides.back();
  ir::Shape even = ir::row_major_strides(pixels.dims);
  for (ir::Size& stride : even) {
    stride = stride * pitch;
  }
  const auto is_plain = [](const Axis& axis) {
    return axis.window == 1 && axis.before == 0 && axis.stride == 1 && axis.input == axis.output;
  };
  if (pixels.strides != even || !std::ranges::all_of(axes_of(context), is_plain)) {
    return std::nullopt;
  }
  return pitch;
}

/// How TMA fetches `rows` rows of the left operand, if it can.
std::optional<TensorMap> left_map(const StepContext& context, std::uint32_t rows) {
  const fusion::View& input = context.step.operands[0];
  const std::int64_t channels = input.dims.back().value();
  const auto may_rise = [](const ir::Size& outer, const ir::Size& inner) {
    return !surely_at_most(inner, outer);
  };
  if (!is_in_chunks(input) ||
      std::ranges::adjacent_find(input.strides, may_rise) != input.strides.end()) {
    return std::nullopt;
  }
  if (const auto pitch = row_pitch(context)) {
    return dense_map(input.dtype, {channels, context.step.body.rows}, {*pitch}, {rows});
  }
  const std::size_t rank = input.dims.size();
  if (rank != 3 && rank != 4) {
    return std::nullopt;
  }
  // A sequence is a picture of one line.
  const auto [depth, height, width] = axes_of(context);
  TensorMap map = dense_map(input.dtype, {channels, width.input, height.input, input.dims[0]},
                            {width.pitch, input.strides[rank - 3], input.strides[0]}, {rows});
  for (const Axis& axis : {width, height}) {
    const ir::Size upper = (axis.output - 1) * axis.stride - axis.before - (axis.input - 1);
    const auto is_near = [](const ir::Size& distance) {
      return surely_at_most(distance, kMaxIm2colReach);
    };
    const ir::Shape distances = {axis.before, upper, 0 - upper, axis.window * axis.dilation};
    if (!std::ranges::all_of(distances, is_near) || axis.stride > kMaxIm2colStride) {
      return std::nullopt;
    }
    map.lower.push_back(0 - axis.before);
    map.upper.push_back(upper);
    map.steps[map.lower.size()] = axis.stride;
  }
  return map;
}

/// Followers that load would keep the tensor cores waiting.
bool suits_streaming(const StepContext& context, const Followers& followers) {
  const auto loads_only_result = [&](const fusion::Step& step) {
    return step.sources() == std::vector{context.step.target()};
  };
  return followers.partner_distance() % kStripColumns == 0 &&
         std::ranges::all_of(context.followers, loads_only_result);
}

/// The streaming kernel takes so many rows of tiles at a time through all the columns. Their left
/// operand stays in the L2 cache, and the weights are read once for them all.
std::int64_t count_band_tiles(const GemmSizes& sizes, const Tile& tile) {
  constexpr std::int64_t kBandRows = 2048;
  return sizes.are_weights_cached() ? 1 : kBandRows / tile.rows;
}

bool can_stream(const StepContext& context, const GemmSizes& sizes) {
  const fusion::View weights = weight_matrix(context, sizes);
  return context.gpu.has_wgmma() && !is_quantized(context.step) && sizes.sections == 1 &&
         sizes.columns % 8 == 0 && context.step.body.code.size() <= kMaxShortBody &&
         is_in_chunks(weights) && surely_at_most(sizes.depth, weights.strides[0]) &&
         left_map(context, 1) && context.conditions.assume_at_most(sizes.rows, kMaxStreamedRows);
}

Launch stream_kernel(const StepContext& context, const GemmSizes& sizes, const Tiling& tiling,
                     const Followers& followers) {
  const Tile& tile = tiling.tile;
  const TensorMap left = left_map(context, tile.rows).value_or(TensorMap());

  KernelWriter writer = context.writer();
  writer.operand("left", context.step.operands[0]);
  writer.map(left);
  const ir::Size pitch = write_weights(writer, context, sizes).strides[0];
  // Every 32 columns arrive in the order that leaves each thread with 8 neighbouring sums. If the
  // last strip is ragged, all the groups of 8 are one axis, beyond which TMA gives zeros.
  const bool is_ragged = sizes.columns % kStripColumns != 0;
  const std::int64_t groups = is_ragged ? sizes.columns / 8 : 4;
  const int copied_strips =
      is_ragged || followers.partner_distance() > 0 ? 1 : tile.columns / kStripColumns;
  writer.map(dense_map(sizes.dtype, {sizes.depth, 2, groups, 4, sizes.columns / 8 / groups},
                       {pitch, 8 * pitch, 2 * pitch, kStripColumns * pitch},
                       {2, 4, 4, static_cast<std::uint32_t>(copied_strips)}));
  write_tiles(writer, context, sizes, tiling, followers, 8);
  writer.number("kHeldRegisters", count_held_registers(sizes, tiling));
  writer.number("kCopiedStrips", copied_strips);
  writer.number("kBandTiles", count_band_tiles(sizes, tile));
  writer.size("kTiles", count_tiles(sizes, tile));
  writer.flag("kFetchesWindows", !left.lower.empty());
  return writer.finish(ir::op_name(context.anchor()), "gemm_stream.cuh",
                       {.blocks = count_blocks(sizes, tiling, context.gpu),
                        .threads = 384,
                        .shared_bytes = shared_bytes(sizes, tiling),
                        .cluster_blocks = tiling.splits});
}

bool can_be_shallow(const StepContext& context, const GemmSizes& sizes) {
  // The kernel has a bit for each tap of each axis, and one more.
  constexpr std::int64_t kMaxTapBits = 31;
  const auto [depth, height, width] = axes_of(context);
  return ir::is_half(sizes.dtype) && !is_quantized(context.step) && sizes.sections == 1 &&
         context.followers.empty() && context.step.body.code.size() <= kMaxShortBody &&
         depth.window + height.window + width.window <= kMaxTapBits &&
         has_weights_in_chunks(context, sizes);
}

Launch shallow_kernel(const StepContext& context, const GemmSizes& sizes, const Tiling& tiling) {
  const fusion::Kernel& body = context.step.body;
  const int share = count_lane_columns(sizes);
  const int width = std::min(natural_width(body), share);

  KernelWriter writer = context.writer();
  writer.operand("left", context.step.operands[0]);
  write_weights(writer, context, sizes);
  write_geometry(writer, context);
  writer.size("kColumns", sizes.columns);
  writer.size("kDepth", sizes.depth);
  writer.flag("kRaggedRows", !is_multiple(sizes.rows, tiling.tile.rows));
  writer.flag("kLeftInChunks", sizes.is_left_in_chunks);
  writer.flag("kRightIsConstant", has_constant_weights(context));
  writer.number("kSteps", tiling.steps);
  writer.number("kShare", share);
  writer.number("kWidth", width);
  write_code(writer, "Body", body, width);
  Launch launch = writer.finish(ir::op_name(context.anchor()), "gemm_shallow.cuh",
                                {.blocks = count_blocks(sizes, tiling, context.gpu),
                                 .threads = tiling.tile.rows,
                                 .shared_bytes = shared_bytes(sizes, tiling),
                                 .resident_blocks = tiling.resident_blocks});
  launch.prefers_l1 = true;
  return launch;
}

Launch write_kernel(const StepContext& context, const GemmSizes& sizes, const Tiling& tiling,
                    const Followers& followers) {
  if (tiling.manner == Manner::Shallow) {
    return shallow_kernel(context, sizes, tiling);
  }
  return (tiling.streams() ? stream_kernel : tile_kernel)(context, sizes, tiling, followers);
}

std::string_view arithmetic_note(const GemmSizes& sizes) {
  if (sizes.element_bytes() == 1) {
    return sizes.dtype == DType::Int8 ? " in int8" : " in FP8";
  }
  return sizes.is_split() ? " in three TF32 products" : "";
}

}  // namespace

Choices gemm_kernels(const StepContext& context) {
  const fusion::Step& step = context.step;
  const std::int64_t groups = count_groups(context);
  const std::int64_t columns = step.body.columns.value();
  const std::int64_t depth = is_quantized(step)
                                 ? step.operands[0].dims.back().value()
                                 : ir::product(step.operands[1].dims).value() / columns;
  const Followers followers(context);
  const GemmSizes sizes{.rows = step.body.rows,
                        .columns = columns / groups,
                        .depth = depth,
                        .sections = groups,
                        .taps = depth * groups / step.operands[0].dims.back().value(),
                        .has_partners = followers.partner_distance() > 0,
                        .is_left_in_chunks = has_left_in_chunks(step, groups),
                        .dtype = step.operands[is_quantized(step) ? 0 : 1].dtype};
  const bool is_trivial =
      surely_less(sizes.rows, divide_up(kMinWorkToChoose, columns * sizes.depth));
  Choices choices;
  const Manners manners{
      .streamed = suits_streaming(context, followers) && can_stream(context, sizes),
      .shallow = can_be_shallow(context, sizes)};
  for (const Tiling& tiling : ranked_tilings(sizes, manners, context.gpu)) {
    choices.push_back(write_kernel(context, sizes, tiling, followers));
    choices.back().variant =
        ir::text("depth ", sizes.depth, arithmetic_note(sizes), ", ", to_string(tiling));
    if (!sizes.rows.is_literal()) {
      choices.back().cost = [sizes, tiling, gpu = context.gpu](const ir::Bindings& bindings) {
        GemmSizes bound = sizes;
        bound.rows = sizes.rows.evaluate(bindings);
        return estimate_nanoseconds(bound, tiling, gpu);
      };
    }
    if (is_trivial || choices.size() == context.max_choices) {
      break;
    }
  }
  return choices;
}

Choices expert_gemm_kernels(const StepContext& context) {
  const fusion::Step& step = context.step;
  const Followers followers(context);
  const GemmSizes sizes{.rows = step.body.rows,
                        .columns = step.body.columns.value(),
                        .depth = step.operands[0].dims.back().value(),
                        .is_left_in_chunks = has_left_in_chunks(step, 1),
                        .dtype = step.result.dtype};
  const ir::Size rows_each = floor_divide(sizes.rows, step.operands[1].dims[0]);
  Choices choices;
  for (const Tile tile : {Tile{64, 128, 1}, Tile{128, 128, 2}}) {
    Tiling tiling{.tile = tile, .steps = divide_up(sizes.depth, sizes.tile_depth())};
    tiling.stages = std::min<std::int64_t>(tiling.steps, tile.rows == 64 ? 4 : 3);
    tiling.resident_blocks =
        shared_bytes(sizes, tiling) <= context.gpu.shared_bytes_each(2) ? 2 : 1;
    const auto cost = [=](const ir::Bindings& bindings) {
      return octaves_between(tile.rows, std::max<std::int64_t>(rows_each.evaluate(bindings), 1));
    };
    choices.push_back(tile_kernel(context, sizes, tiling, followers));
    choices.back().variant = ir::text("grouped, ", to_string(tiling));
    choices.back().cost = cost;
  }
  if (!rows_each.is_literal()) {
    return choices;
  }
  Launch best = choices[choices[1].cost({}) < choices[0].cost({}) ? 1 : 0];
  best.cost = nullptr;
  return {best};
}

}  // namespace envoi::cuda
