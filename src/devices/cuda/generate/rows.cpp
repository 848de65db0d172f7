#include <algorithm>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/followers.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kUsualThreads = 256;
constexpr int kMaxThreads = 1024;
constexpr int kMaxResidentItems = 4;

/// Blocks are smaller where that spreads the threads over more multiprocessors.
int threads_for(const ir::Size& total, const Gpu& gpu) {
  if (!total.is_literal()) {
    return kUsualThreads;
  }
  return power_of_two(divide_up(total.value(), gpu.multiprocessors), kWarp, kUsualThreads);
}

/// How many threads keep the GPU's memory busy.
std::int64_t saturating_threads(const Gpu& gpu) {
  return gpu.multiprocessors * kMaxThreads;
}

DType prologue_dtype(const fusion::Step& step) {
  return prologue_of(step).code.back().dtype;
}

/// Writes the prologue and body of a step whose grids are the same.
void write_row_code(KernelWriter& writer, const fusion::Step& step, int width) {
  writer.size("kRows", step.body.rows);
  writer.size("kColumns", step.body.columns);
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

/// How many threads share a row of so many groups. With few rows the time is latency, which more
/// threads shorten. A warp needs no barrier.
int normalizing_team(std::int64_t rows, std::int64_t groups, const Gpu& gpu) {
  const bool is_large = rows * groups >= saturating_threads(gpu);
  const bool fits_warp = groups <= kWarp * kMaxResidentItems;
  const std::int64_t items_wanted = is_large || !fits_warp ? 3 : 1;
  return power_of_two(divide_up(groups, items_wanted), 1, fits_warp ? kWarp : kMaxThreads / 2);
}

Launch normalize_kernel(const StepContext& context, int team, std::int64_t held) {
  const ir::Size& rows = context.step.body.rows;
  const int threads = std::max(team, std::min(threads_for(rows * team, context.gpu), 128));
  KernelWriter writer = context.writer();
  write_normalized_row(writer, context, team, held);
  writer.flag("kNextMayStartEarly", context.next_may_start_early);
  return writer.finish(ir::op_name(context.anchor()), "normalize.cuh",
                       {.blocks = divide_up(rows, threads / team), .threads = threads});
}

/// As kernels/reduce.cuh names them.
struct ReductionTeam {
  int size;
  int spacing;
};

class ReductionWriter {
 public:
  explicit ReductionWriter(const StepContext& context)
      : context_(context),
        extents_(context.step.extents),
        along_rows_(extents_.inner == 1),
        width_(natural_width(context.prologue())),
        slots_(floor_divide(extents_.outer * extents_.inner, results())),
        steps_(along_rows_ ? floor_divide(extents_.length, width_) : extents_.length),
        inner_groups_(along_rows_ ? 1 : floor_divide(extents_.inner, width_)) {}

  [[nodiscard]] Choices write() const {
    const auto best_team = [slots = slots_, steps = steps_, inner = inner_groups_,
                            along_rows = along_rows_,
                            busy = saturating_threads(context_.gpu)](const auto& number) {
      // Neighbouring threads read neighbouring memory: along the row, or else across the slots.
      const std::int64_t spare = divide_up(busy, number(slots));
      const int spacing = power_of_two(number(inner), 1, spare > 8 ? 8 : kWarp);
      const std::int64_t wanted = divide_up(number(steps), kStepsPerThread);
      const std::int64_t size = along_rows ? wanted : std::min(wanted, spare);
      return ReductionTeam{power_of_two(size, 1, kUsualThreads / spacing), spacing};
    };
    const ReductionTeam usual = best_team(typical);
    const bool is_for_one_thread =
        surely_at_most(steps_, kStepsPerThread) && inner_groups_.is_literal();
    if (steps_.is_literal() && (along_rows_ || slots_.is_literal() || is_for_one_thread)) {
      return {launch(usual)};
    }
    std::vector<ReductionTeam> teams = {{kWarp, 1}, {kUsualThreads, 1}, {2, 1}};
    if (!along_rows_) {
      const int spacing = power_of_two(typical(inner_groups_), 1, kWarp);
      teams = {{kUsualThreads / spacing, spacing}, {1, spacing}};
      if (!inner_groups_.is_literal()) {
        teams.push_back({kUsualThreads / 4, 4});
      }
    }
    Choices choices;
    for (const ReductionTeam team : teams) {
      choices.push_back(launch(team));
      choices.back().variant = ir::text("team ", team.size);
      choices.back().cost = [=](const ir::Bindings& bindings) {
        const ReductionTeam best =
            best_team([&](const ir::Size& size) { return size.evaluate(bindings); });
        return octaves_between(team.size, best.size) + octaves_between(team.spacing, best.spacing);
      };
    }
    return choices;
  }

 private:
  static constexpr std::int64_t kStepsPerThread = 4;
  static constexpr std::int64_t kMinRoundsToSplit = 8;
  static constexpr std::int64_t kPartialBytes = 16;

  [[nodiscard]] int results() const { return along_rows_ ? 1 : width_; }

  [[nodiscard]] Launch launch(ReductionTeam team) const {
    const Gpu& gpu = context_.gpu;
    const int threads = std::max(team.size * team.spacing, threads_for(slots_ * team.size, gpu));
    const ir::Size tiles = divide_up(slots_, threads / team.size);
    const ir::Size rounds = floor_divide(steps_, team.size * kStepsPerThread);
    const ir::Size most_splits = rounds * minimum(floor_divide(rounds, kMinRoundsToSplit), 1);
    const ir::Size splits =
        maximum(minimum(floor_divide(4 * gpu.multiprocessors, tiles), most_splits), 1);

    KernelWriter writer = context_.writer();
    const ir::Reduction kind = std::get<ir::Reduce>(context_.anchor()).kind;
    writer.reduction(value_reduction(kind), prologue_dtype(context_.step));
    writer.flag("kFindsPosition", value_reduction(kind) != kind);
    writer.flag("kAlongRows", along_rows_);
    writer.size("kOuter", extents_.outer);
    writer.size("kLength", extents_.length);
    writer.size("kInner", extents_.inner);
    writer.number("kWidth", width_);
    writer.number("kTeam", team.size);
    writer.number("kSpacing", team.spacing);
    writer.size("kSplits", splits);
    writer.scratch(minimum(splits - 1, 1) * splits * slots_ * (results() * kPartialBytes));
    write_code(writer, "Prologue", context_.prologue(), width_);
    write_code(writer, "Body", context_.step.body, results());
    return writer.finish("reduce", "reduce.cuh", {.blocks = tiles * splits, .threads = threads});
  }

  const StepContext& context_;
  const fusion::ReductionExtents& extents_;
  bool along_rows_;
  int width_;
  ir::Size slots_;
  ir::Size steps_;
  ir::Size inner_groups_;
};

}  // namespace

Launch pointwise_kernel(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const int width = natural_width(body);
  const ir::Size groups = floor_divide(body.columns, width);
  const ir::Size total = body.rows * groups;
  const bool may_be_large = !surely_less(total, 4 * saturating_threads(context.gpu));
  const int items = may_be_large ? std::clamp(8 / width, 2, 4) : 1;
  const int threads = threads_for(total, context.gpu);

  KernelWriter writer = context.writer();
  // Strides cost no more as arguments, but divisors would.
  const bool has_strides = std::ranges::all_of(
      body.code,
      [](const fusion::Instruction& instruction) { return instruction.index.is_affine(); });
  if (has_strides) {
    writer.pass_sizes();
  }
  writer.flag("kOneRow", body.rows == 1);
  writer.flag("kRagged", has_strides || !is_multiple(total, threads * items));
  writer.size("kTotal", total);
  writer.divisor("kGroups", groups);
  writer.number("kItems", items);
  write_code(writer, "Body", body, width);
  return writer.finish("pointwise", "pointwise.cuh",
                       {.blocks = divide_up(total, threads * items), .threads = threads});
}

std::int64_t held_items(const fusion::Step& step, int team) {
  const ir::Size items = divide_up(floor_divide(step.body.columns, row_width(step)), team);
  return items.is_literal() && items.value() <= kMaxResidentItems ? items.value() : 0;
}

void write_normalization(KernelWriter& writer, const fusion::Step& step, int team,
                         std::int64_t held_items, int width) {
  width = width == 0 ? row_width(step) : width;
  const ir::Size groups = floor_divide(step.body.columns, width);
  const DType dtype = prologue_dtype(step);
  writer.alias("Number", dtype);
  writer.flag("kSoftmax", std::holds_alternative<ir::Softmax>(anchor_of(step)));
  writer.flag("kCentered", std::holds_alternative<ir::LayerNorm>(anchor_of(step)));
  writer.real("kEpsilon", epsilon_of(anchor_of(step)));
  writer.number("kTeam", team);
  writer.size("kGroups", groups);
  writer.size("kItems", held_items > 0 ? held_items : divide_up(groups, team));
  writer.flag("kRagged", !groups.is_literal() || !is_multiple(groups, team));
  writer.flag("kResident", held_items > 0);
  writer.number("kHeld", std::max<std::int64_t>(held_items, 1));
  write_row_code(writer, step, width);
  const auto operand_or = [&](std::size_t position, double neutral) {
    return position < step.operands.size() ? view_reader(step.operands[position], 0)
                                           : constant_reader(dtype, neutral);
  };
  write_code(writer, "Scale", operand_or(0, 1.0), width);
  write_code(writer, "Shift", operand_or(1, -0.0), width);
}

void write_normalized_row(KernelWriter& writer, const StepContext& context, int team,
                          std::int64_t held_items) {
  const Followers followers(context);
  fusion::Step norm = context.step;
  norm.body = followers.body();
  const int width = followers.partner_distance() > 0 ? kFollowerWidth : row_width(context.step);
  write_normalization(writer, norm, team, held_items, width);
  followers.write(writer, width);
}

ir::Size count_row_groups(const fusion::Step& norm, bool has_partners) {
  return floor_divide(norm.body.columns, has_partners ? kFollowerWidth : row_width(norm));
}

Choices normalize_kernels(const StepContext& context) {
  const fusion::Step& step = context.step;
  const bool has_partners = need_partners(context.followers, step);
  const ir::Size groups = count_row_groups(step, has_partners);
  if (has_partners) {
    return {normalize_kernel(context, static_cast<int>(groups.value()), 1)};
  }
  if (groups.is_literal()) {
    const int team = normalizing_team(typical(step.body.rows), groups.value(), context.gpu);
    return {normalize_kernel(context, team, held_items(step, team))};
  }
  // The first takes a row of any length. The others keep a shorter one in registers.
  Choices choices = {normalize_kernel(context, kUsualThreads, 0)};
  choices.back().variant = ir::text("team ", kUsualThreads);
  choices.back().cost = [](const ir::Bindings& /*bindings*/) { return kMaxThreads; };
  for (const int team : {kWarp, kUsualThreads, 4}) {
    if (!surely_less(team * kMaxResidentItems, groups)) {
      choices.push_back(normalize_kernel(context, team, kMaxResidentItems));
      choices.back().variant = ir::text("team ", team, ", resident");
      choices.back().cost = [=](const ir::Bindings& bindings) {
        return groups.evaluate(bindings) <= team * kMaxResidentItems ? team : kCannotRun;
      };
    }
  }
  return choices;
}

Choices reduce_kernels(const StepContext& context) {
  return ReductionWriter(context).write();
}

Launch scan_kernel(const StepContext& context) {
  const fusion::Kernel& body = context.step.body;
  const int width = row_width(context.step);
  KernelWriter writer = context.writer();
  writer.reduction(std::get<ir::Scan>(context.anchor()).kind, prologue_dtype(context.step));
  write_row_code(writer, context.step, width);
  const int most = body.columns.is_literal() ? kMaxThreads / 2 : kUsualThreads;
  const int threads = power_of_two(typical(body.columns) / width, kWarp, most);
  return writer.finish("scan", "scan.cuh", {.blocks = body.rows, .threads = threads});
}

}  // namespace envoi::cuda
