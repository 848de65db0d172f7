#include <algorithm>
#include <bit>
#include <limits>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kUsualThreads = 256;
constexpr int kMaxThreads = 1024;
constexpr int kMaxResidentItems = 4;

/// The first power of two from `count`, within bounds that are powers of two.
int power_of_two(std::int64_t count, std::int64_t low, std::int64_t high) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp(count, low, high))));
}

/// Blocks are smaller where that spreads the threads over more multiprocessors.
int threads_for(std::int64_t total, const Gpu& gpu) {
  const int least = gpu.any_size ? kUsualThreads : kWarp;
  return power_of_two(divide_up(total, gpu.multiprocessors), least, kUsualThreads);
}

/// How many threads keep the GPU's memory busy.
std::int64_t saturating_threads(const Gpu& gpu) {
  return gpu.multiprocessors * kMaxThreads;
}

const ir::Op& anchor_of(const fusion::Step& step) {
  if (!step.anchor) {
    throw ir::GraphError("The step has no anchor");
  }
  return *step.anchor;
}

const fusion::Kernel& prologue_of(const fusion::Step& step) {
  if (!step.prologue) {
    throw ir::GraphError("The step has no prologue");
  }
  return *step.prologue;
}

DType prologue_dtype(const fusion::Step& step) {
  return prologue_of(step).code.back().dtype;
}

/// Writes the prologue and body of a step whose grids are the same.
void write_row_code(KernelWriter& writer, const fusion::Step& step, int width) {
  writer.extent("kRows", step.body.rows);
  writer.extent("kColumns", step.body.columns);
  writer.number("kWidth", width);
  write_code(writer, "Prologue", prologue_of(step), width);
  write_code(writer, "Body", step.body, width);
}

int row_width(const fusion::Step& step) {
  return std::max(natural_width(prologue_of(step)), natural_width(step.body));
}

double epsilon_of(const ir::Op& anchor) {
  if (const auto* norm = std::get_if<ir::LayerNorm>(&anchor)) {
    return norm->epsilon;
  }
  const auto* norm = std::get_if<ir::RmsNorm>(&anchor);
  return norm == nullptr ? 0 : norm->epsilon;
}

ir::Reduction value_reduction(ir::Reduction kind) {
  if (kind == ir::Reduction::ArgMinimum) {
    return ir::Reduction::Minimum;
  }
  return kind == ir::Reduction::ArgMaximum ? ir::Reduction::Maximum : kind;
}

}  // namespace

const ir::Op& StepContext::anchor() const {
  return anchor_of(step);
}

const fusion::Kernel& StepContext::prologue() const {
  return prologue_of(step);
}

Launch pointwise_kernel(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const int width = natural_width(body);
  const std::int64_t total = body.rows * body.columns / width;
  const bool is_large = total >= 4 * saturating_threads(context.gpu);
  const int items = is_large ? std::clamp(8 / width, 2, 4) : 1;
  const int threads = threads_for(total, context.gpu);

  KernelWriter writer = context.writer();
  writer.flag("kOneRow", body.rows == 1);
  writer.extent("kRows", body.rows);
  writer.extent("kGroups", body.columns / width);
  writer.number("kItems", items);
  write_code(writer, "Body", body, width);
  return writer.finish("pointwise", "pointwise.cuh",
                       {.blocks = divide_up(total, threads * items), .threads = threads});
}

void write_normalization(KernelWriter& writer, const fusion::Step& step, int team) {
  const int width = row_width(step);
  const std::int64_t items = divide_up(step.body.columns / width, team);
  const DType dtype = prologue_dtype(step);
  writer.alias("Number", dtype);
  writer.flag("kSoftmax", std::holds_alternative<ir::Softmax>(anchor_of(step)));
  writer.flag("kCentered", std::holds_alternative<ir::LayerNorm>(anchor_of(step)));
  writer.real("kEpsilon", epsilon_of(anchor_of(step)));
  writer.number("kTeam", team);
  writer.number("kItems", items);
  writer.flag("kResident", items <= kMaxResidentItems);
  write_row_code(writer, step, width);
  const auto operand_or = [&](std::size_t position, double neutral) {
    return position < step.operands.size() ? view_reader(step.operands[position], 0)
                                           : constant_reader(dtype, neutral);
  };
  write_code(writer, "Scale", operand_or(0, 1.0), width);
  write_code(writer, "Shift", operand_or(1, -0.0), width);
}

Launch normalize_kernel(const StepContext& context) {
  const fusion::Step& step = context.step;
  const std::int64_t groups = step.body.columns / row_width(step);
  const std::int64_t rows = step.body.rows;
  // With few rows the time is latency, which more threads shorten. A warp needs no barrier.
  const bool is_large = rows * groups >= saturating_threads(context.gpu);
  const std::int64_t items_wanted = is_large || groups > kWarp * kMaxResidentItems ? 3 : 1;
  int team = power_of_two(divide_up(groups, items_wanted), 1, kMaxThreads / 2);
  if (groups <= kWarp * kMaxResidentItems) {
    team = std::min(team, kWarp);
  }
  const int threads = std::max(team, std::min(threads_for(rows * team, context.gpu), 128));

  // A row stays in registers, which takes sizes that the compiler knows.
  Gpu fixed = context.gpu;
  fixed.any_size = false;
  KernelWriter writer(context.schedule, fixed);
  write_normalization(writer, step, team);
  return writer.finish(ir::op_name(context.anchor()), "normalize.cuh",
                       {.blocks = divide_up(rows, threads / team), .threads = threads});
}

Launch reduce_kernel(const StepContext& context) {
  constexpr std::int64_t kStepsPerThread = 4;
  constexpr std::int64_t kMinRoundsToSplit = 8;
  constexpr std::size_t kPartialBytes = 16;
  const auto [outer, length, inner] = context.step.extents;
  const bool along_rows = inner == 1;
  const int width = natural_width(prologue_of(context.step));
  const int results = along_rows ? 1 : width;
  const std::int64_t slots = outer * inner / results;
  const std::int64_t steps = along_rows ? length / width : length;

  // Neighbouring threads read neighbouring memory: along the row, or else across the slots.
  const std::int64_t spare = divide_up(saturating_threads(context.gpu), slots);
  const int spacing = along_rows ? 1 : power_of_two(inner / width, 1, spare > 8 ? 8 : kWarp);
  const std::int64_t team_wanted =
      std::min(divide_up(steps, kStepsPerThread), along_rows ? steps : spare);
  const int team = power_of_two(team_wanted, 1, kUsualThreads / spacing);
  const int threads = std::max(team * spacing, threads_for(slots * team, context.gpu));
  const std::int64_t tiles = divide_up(slots, threads / team);
  const std::int64_t team_rounds = steps / (team * kStepsPerThread);
  const std::int64_t splits =
      team_rounds < kMinRoundsToSplit
          ? 1
          : std::clamp<std::int64_t>(4 * context.gpu.multiprocessors / tiles, 1, team_rounds);

  KernelWriter writer = context.writer();
  const ir::Reduction kind = std::get<ir::Reduce>(context.anchor()).kind;
  writer.reduction(value_reduction(kind), prologue_dtype(context.step));
  writer.flag("kFindsPosition", value_reduction(kind) != kind);
  writer.flag("kAlongRows", along_rows);
  writer.extent("kOuter", outer);
  writer.extent("kLength", length);
  writer.extent("kInner", inner);
  writer.number("kWidth", width);
  writer.number("kTeam", team);
  writer.number("kSpacing", spacing);
  writer.extent("kSplits", splits);
  writer.scratch(splits == 1 ? 0 : slots * splits * results * kPartialBytes);
  write_code(writer, "Prologue", prologue_of(context.step), width);
  write_code(writer, "Body", context.step.body, results);
  return writer.finish("reduce", "reduce.cuh", {.blocks = tiles * splits, .threads = threads});
}

Launch scan_kernel(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const int width = row_width(context.step);
  KernelWriter writer = context.writer();
  writer.reduction(std::get<ir::Scan>(context.anchor()).kind, prologue_dtype(context.step));
  write_row_code(writer, context.step, width);
  const int least = context.gpu.any_size ? kUsualThreads : kWarp;
  const int threads = power_of_two(body.columns / width, least, kMaxThreads / 2);
  return writer.finish("scan", "scan.cuh", {.blocks = body.rows, .threads = threads});
}

std::vector<Launch> sort_kernels(const StepContext& context) {
  constexpr std::int64_t kMaxFirstRun = 2048;
  const std::int64_t rows = context.prologue().rows;
  const std::int64_t columns = context.prologue().columns;
  const auto* top = std::get_if<ir::TopK>(&context.anchor());
  const bool descending =
      top != nullptr ? top->descending : std::get<ir::ArgSort>(context.anchor()).descending;
  const std::int64_t start = top != nullptr ? top->start.value() : 0;
  const std::int64_t kept = start + context.step.body.columns;
  const DType dtype = prologue_dtype(context.step);
  const bool is_wide = dtype_size(dtype) == 8 || columns > std::numeric_limits<std::int32_t>::max();
  const DType word = is_wide ? DType::UInt64 : DType::UInt32;

  std::vector<Launch> passes;
  const std::int64_t first_run =
      power_of_two(columns, context.gpu.any_size ? 2 * kWarp : 1, kMaxFirstRun);
  for (std::int64_t run = first_run; run == first_run || run < 2 * columns; run *= 2) {
    // Of each run, only the entries that may end among the kept ones go on.
    const std::int64_t half = (run + 1) / 2;
    const std::int64_t merged = divide_up(columns, half) * std::min(half, kept);
    KernelWriter writer = context.writer();
    writer.alias("Number", dtype);
    writer.alias("Word", word);
    writer.flag("kDescending", descending);
    writer.number("kPass", std::ssize(passes));
    writer.flag("kIsLastPass", run >= columns);
    writer.size("kRun", run);
    writer.extent("kRows", rows);
    writer.extent("kColumns", columns);
    writer.extent("kStart", start);
    writer.extent("kKept", kept);
    writer.scratch(columns <= kMaxFirstRun ? 0 : 2 * rows * columns * 2 * dtype_size(word));
    write_code(writer, "Prologue", context.prologue(), 1);
    write_code(writer, "Body", context.step.body, 1);
    const Grid first{.blocks = rows * divide_up(columns, run),
                     .threads = power_of_two(run / 2, kWarp, kMaxThreads / 2)};
    const Grid later{.blocks = divide_up(rows * merged, kUsualThreads), .threads = kUsualThreads};
    passes.push_back(
        writer.finish(ir::op_name(context.anchor()), "sort.cuh", passes.empty() ? first : later));
  }
  return passes;
}

}  // namespace envoi::cuda
