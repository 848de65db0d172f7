#include <algorithm>
#include <array>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr int kThreads = 128;
constexpr std::int64_t kMaxUnrolledProducts = 384;

template <class Operator>
std::array<Axis, 3> axes_of(const Operator& op, std::span<const std::int64_t> window,
                            const fusion::Step& step) {
  const fusion::View& input = step.operands[0];
  const ir::Shape& result = step.result.shape;
  std::array<Axis, 3> axes;
  for (std::size_t axis = 0; axis < op.strides.size(); ++axis) {
    axes.at(axes.size() - op.strides.size() + axis) = {.input = input.dims[axis + 1],
                                                       .output = result[axis + 1],
                                                       .window = window[axis],
                                                       .stride = op.strides[axis],
                                                       .before = op.before[axis],
                                                       .dilation = op.dilations[axis],
                                                       .pitch = input.strides[axis + 1]};
  }
  return axes;
}

/// A convolution's weights [outputs, window..., inputs], as [window..., inputs, outputs].
fusion::View channels_last(fusion::View weights) {
  std::ranges::rotate(weights.dims, weights.dims.begin() + 1);
  std::ranges::rotate(weights.strides, weights.strides.begin() + 1);
  return weights;
}

Launch window_kernel(const StepContext& context, int width) {
  const fusion::Step& step = context.step;
  const auto* pool = std::get_if<ir::Pool>(&context.anchor());
  const DType dtype = step.result.dtype;

  KernelWriter writer = context.writer();
  writer.operand("input", step.operands[0]);
  write_geometry(writer, context);
  writer.number("kWidth", width);
  writer.condition("HAS_FILTER", pool == nullptr);
  writer.reduction(pool == nullptr ? ir::Reduction::Sum : pool->kind, dtype);
  const fusion::Kernel filter = pool == nullptr ? view_reader(channels_last(step.operands[1]),
                                                              step.operands[1].dims.size() - 1)
                                                : constant_reader(dtype, 1);
  write_code(writer, "Filter", filter, width);
  write_code(writer, "Body", step.body, width);
  const ir::Size total = step.body.rows * (step.body.columns.value() / width);
  Launch launch = writer.finish(pool == nullptr ? "depthwise" : "pool", "window.cuh",
                                {.blocks = divide_up(total, kThreads), .threads = kThreads});
  launch.variant = ir::text("width ", width);
  // Neighbouring windows overlap.
  launch.prefers_l1 = launch.prefers_l1 || !total.is_literal();
  return launch;
}

Launch strip_kernel(const StepContext& context) {
  constexpr std::int64_t kMaxPositions = 8;
  const fusion::Step& step = context.step;
  const std::array axes = axes_of(context);
  // Long strips of few channels are the quickest. With many taps, loads of 4 bytes are too many.
  const bool is_wide = ir::is_half(step.result.dtype) && axes[2].window > 3;
  const int width = pack_width(step.operands[0], is_wide ? 4 : 2);
  const ir::Size& outputs = axes[2].output;
  const std::int64_t positions =
      divide_up(outputs.value(), divide_up(outputs.value(), kMaxPositions));
  const ir::Size strips = divide_up(outputs, positions);
  const ir::Size total = step.result.shape.front() * axes[0].output * axes[1].output * strips *
                         (step.body.columns.value() / width);
  const fusion::View& filter = step.operands[1];

  KernelWriter writer = context.writer();
  writer.operand("input", step.operands[0]);
  write_geometry(writer, context);
  writer.alias("Number", ir::compute_type(step.result.dtype));
  writer.number("kWidth", width);
  writer.number("kPositions", positions);
  // Only the loads of a few lines fit in the registers together.
  const std::int64_t lines = axes[0].window * axes[1].window;
  writer.number("kLinesTogether", lines <= 3 ? lines : 1);
  writer.flag("kRagged", !is_multiple(outputs, positions));
  writer.size("kLineOutputs", outputs);
  writer.divisor("kStrips", strips);
  writer.size("kTotal", total);
  write_code(writer, "Filter", view_reader(channels_last(filter), filter.dims.size() - 1), width);
  write_code(writer, "Body", step.body, width);
  Launch launch = writer.finish(
      "depthwise", "depthwise.cuh",
      {.blocks = divide_up(total, kThreads), .threads = kThreads, .resident_blocks = 4});
  launch.variant = ir::text("width ", width, ", positions ", positions);
  launch.prefers_l1 = true;
  return launch;
}

/// Whether neighbours in a line share inputs, and there are enough to fill the GPU in strips.
bool suits_strips(const StepContext& context) {
  constexpr std::int64_t kMaxLineTaps = 9;
  constexpr std::int64_t kFewestElementsEach = 8192;
  const Axis axis = axes_of(context)[2];
  const ir::Type& result = context.step.result;
  return std::holds_alternative<ir::Convolution>(context.anchor()) &&
         result.dtype != DType::Float64 && axis.dilation == 1 && axis.stride <= 2 &&
         axis.stride < axis.window && axis.window <= kMaxLineTaps &&
         result.elements().is_literal() &&
         result.count() >= context.gpu.multiprocessors * kFewestElementsEach;
}

Launch narrow_group_kernel(const StepContext& context, int width, int positions) {
  const fusion::Step& step = context.step;
  const fusion::View& filter = step.operands[1];
  const std::int64_t group_inputs = filter.dims.back().value();
  const std::int64_t columns = step.body.columns.value();
  const std::array axes = axes_of(context);
  const std::int64_t taps = axes[0].window * axes[1].window * axes[2].window;

  KernelWriter writer = context.writer();
  writer.operand("input", step.operands[0]);
  write_geometry(writer, context);
  writer.size("kColumns", columns);
  writer.number("kGroupInputs", group_inputs);
  writer.size("kGroupOutputs", columns / count_groups(context));
  writer.number("kInputWidth", pack_width(step.operands[0], dividing_width(8, group_inputs)));
  writer.number("kWidth", width);
  writer.number("kPositions", positions);
  // With more taps in flight a thread waits less, as long as it has the registers.
  const std::int64_t room = kMaxUnrolledProducts / (group_inputs * width * positions);
  writer.number("kTapsTogether",
                taps <= room ? taps : (axes[2].window <= room ? axes[2].window : 1));
  write_code(writer, "Filter", view_reader(channels_last(filter), filter.dims.size() - 1), width);
  write_code(writer, "Body", step.body, width);
  const ir::Size total = divide_up(step.body.rows, positions) * (columns / width);
  Launch launch = writer.finish("convolution", "narrow_groups.cuh",
                                {.blocks = divide_up(total, kThreads), .threads = kThreads});
  launch.variant = ir::text("width ", width, ", positions ", positions);
  launch.prefers_l1 = launch.prefers_l1 || !total.is_literal();
  return launch;
}

}  // namespace

std::int64_t count_groups(const StepContext& context) {
  const auto* convolution = std::get_if<ir::Convolution>(&context.anchor());
  return convolution != nullptr ? convolution->groups : 1;
}

std::array<Axis, 3> axes_of(const StepContext& context) {
  if (const auto* pool = std::get_if<ir::Pool>(&context.anchor())) {
    return axes_of(*pool, pool->window, context.step);
  }
  if (const auto* convolution = std::get_if<ir::Convolution>(&context.anchor())) {
    const ir::Dims filter = ir::to_dims(context.step.operands[1].dims);
    return axes_of(*convolution, std::span(filter).subspan(1), context.step);
  }
  return {};
}

int pack_width(const fusion::View& view, int width) {
  if (view.strides.back() != 1) {
    return 1;
  }
  width = dividing_width(dividing_width(width, view.dims.back()), view.offset);
  for (std::size_t axis = 0; axis + 1 < view.dims.size(); ++axis) {
    width = view.dims[axis] == 1 ? width : dividing_width(width, view.strides[axis]);
  }
  return width;
}

void write_geometry(KernelWriter& writer, const StepContext& context) {
  constexpr std::array kNames = {"DepthAxis", "HeightAxis", "WidthAxis"};
  const fusion::View& input = context.step.operands[0];
  writer.alias("Element", input.dtype);
  writer.size("kRows", context.step.body.rows);
  writer.size("kChannels", input.dims.back().value());
  writer.size("kChannelPitch", input.strides.back());
  writer.size("kBatchPitch", input.strides.front());

  const std::array axes = axes_of(context);
  ir::Size span = input.dims.front() * input.strides.front();
  for (std::size_t position = 0; position < axes.size(); ++position) {
    const Axis& axis = axes.at(position);
    writer.line("struct ", kNames.at(position), " {");
    writer.size("kWindow", axis.window);
    writer.size("kStride", axis.stride);
    writer.size("kDilation", axis.dilation);
    writer.flag("kPadded", axis.before != 0 || !surely_less(axis.reach(), axis.input));
    writer.accessor("inputs", writer.size_text(axis.input));
    writer.accessor("outputs", writer.divisor_text(axis.output));
    writer.accessor("before", writer.size_text(axis.before));
    writer.accessor("pitch", writer.size_text(axis.pitch));
    writer.line("};");
    writer.reach(axis.input);
    span = span + (axis.reach() + axis.before) * maximum(axis.pitch, 1);
  }
  writer.reach(span);
}

Choices window_kernels(const StepContext& context) {
  if (suits_strips(context)) {
    return {strip_kernel(context)};
  }
  const fusion::View& input = context.step.operands[0];
  const int widest = std::min(8, static_cast<int>(16 / dtype_size(input.dtype)));
  int width = pack_width(input, widest);
  // A small step is quickest with many short threads.
  const std::int64_t elements = typical(context.step.result.elements());
  while (width > 2 && elements / width < context.gpu.multiprocessors * 256) {
    width /= 2;
  }
  return {window_kernel(context, width)};
}

Choices narrow_group_kernels(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const int width = dividing_width(8, body.columns.value() / count_groups(context));
  // A small step is quickest with many short threads.
  const std::int64_t items = typical(body.rows * body.columns) / width;
  const bool is_small = items < context.gpu.multiprocessors * 512;
  Choices choices = {narrow_group_kernel(context, width, is_small ? 1 : 4)};
  if (context.max_choices > 1 && items >= context.gpu.multiprocessors * kThreads) {
    choices.push_back(narrow_group_kernel(context, width, is_small ? 2 : 8));
  }
  if (context.max_choices > 2 && !is_small) {
    choices.push_back(narrow_group_kernel(context, width, 2));
  }
  return choices;
}

}  // namespace envoi::cuda
