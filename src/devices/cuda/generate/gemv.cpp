#include <algorithm>
#include <limits>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"
#include "fusion/follower.h"

namespace envoi::cuda {
namespace {

using fusion::Follower;

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kMaxBatch = 4;

/// How kernels/gemv.cuh divides its work, under the names that it explains.
struct Division {
  int team = kWarp;
  int batch = 1;
  int unit = 1;
  std::int64_t blocks = 1;
  std::int64_t block_slots = 1;
  std::int64_t steps = 1;
  std::int64_t stages = 1;
  std::int64_t shared_bytes = 0;
  /// Roughly how many a thread runs.
  std::int64_t instructions = std::numeric_limits<std::int64_t>::max();
};

/// The most that a kernel uses. Where kernels overlap, this and `exclusive_shared_bytes` fit
/// together, with room for their norms and for the attention between them.
std::int64_t usual_shared_bytes(const Gpu& gpu) {
  return gpu.overlaps_launches() ? gpu.shared_bytes_each(2) - (10 << 10)
                                 : gpu.shared_bytes_each(1) - (4 << 10);
}

std::int64_t exclusive_shared_bytes(const Gpu& gpu) {
  return gpu.shared_bytes_each(2) + 128;
}

/// A kernel that starts while another runs may get two blocks on one multiprocessor, and then takes
/// twice as long. Asking for over half of the shared memory prevents that, and the next GEMV then
/// finds room for just one block beside each.
std::int64_t reserved_shared_bytes(const StepContext& context, const Division& division) {
  const Gpu& gpu = context.gpu;
  if (!gpu.overlaps_launches() || division.blocks > gpu.multiprocessors) {
    return division.shared_bytes;
  }
  const bool follows_exclusive = context.previous_shared_bytes == exclusive_shared_bytes(gpu);
  return std::max(division.shared_bytes,
                  follows_exclusive ? usual_shared_bytes(gpu) : exclusive_shared_bytes(gpu));
}

/// Fills in what follows from the team, the batch and the unit.
Division completed(const StepContext& context, Division division) {
  const fusion::Step& step = context.step;
  const std::int64_t processors = context.gpu.multiprocessors;
  const fusion::View& vector = step.operands[0];
  const std::int64_t chunks = vector.dims[1].value() / chunk_depth(step);
  // A thread finishes each column of a block, so very many columns take several waves of blocks.
  const std::int64_t waves = divide_up(step.body.columns.value(), processors * kThreads);
  const std::int64_t units = step.body.columns.value() / division.unit;
  division.blocks = std::min(units, waves * processors);
  division.block_slots = divide_up(units, division.blocks) * division.unit;
  const std::int64_t teams = kThreads / division.team;
  const std::int64_t rounds = divide_up(division.block_slots, teams * division.batch);
  division.steps = rounds * divide_up(chunks, division.team);

  const auto chunk_bytes = static_cast<std::int64_t>(chunk_depth(step) * dtype_size(vector.dtype));
  const std::int64_t warps = division.team / kWarp;
  const std::int64_t fixed_bytes =
      round_up(chunks, 8) * chunk_bytes + 128 + round_up(warps * division.block_slots * 4, 16);
  const std::int64_t group_words = std::ssize(step.operands) - 2;
  const std::int64_t stage_bytes = (16 + 4 * group_words) * division.batch * kThreads;
  const std::int64_t room = usual_shared_bytes(context.gpu) - fixed_bytes;
  division.stages = std::clamp<std::int64_t>(room / stage_bytes, 1, division.steps);
  division.shared_bytes = fixed_bytes + division.stages * stage_bytes;

  if (room >= std::min<std::int64_t>(division.steps, 3) * stage_bytes) {
    const std::int64_t each_column = chunk_depth(step) * (is_quantized(step) ? 3 : 2) + 8;
    const std::int64_t each_step = 20 + chunk_depth(step) + division.batch * each_column;
    division.instructions =
        division.steps * each_step + rounds * (20 + 12 * division.batch) + 4 * warps;
  }
  return division;
}

Division best_division(const StepContext& context, std::int64_t partner_distance) {
  const fusion::Step& step = context.step;
  const int pair = partner_distance == 0 ? 1 : 2;
  Division best = completed(context, {.unit = pair});
  for (int batch = 1; batch <= kMaxBatch; batch *= 2) {
    // Each batch must have its columns in the same pattern.
    const bool is_even = step.body.columns.value() % batch == 0 &&
                         (partner_distance <= 1 || 2 * partner_distance % batch == 0);
    for (int team = kWarp; is_even && team <= kThreads; team *= 2) {
      const Division division = completed(context, {team, batch, std::max(batch, pair)});
      best = division.instructions < best.instructions ? division : best;
    }
  }
  return best;
}

void write_input(KernelWriter& writer, const StepContext& context) {
  writer.condition("HAS_NORM", context.norm != nullptr);
  if (context.norm == nullptr) {
    const fusion::Kernel reader = view_reader(context.step.operands[0], 1);
    writer.number("kInputWidth", natural_width(reader));
    write_code(writer, "Reader", reader, natural_width(reader));
    return;
  }
  fusion::Step norm = *context.norm;
  norm.body = without_store(norm.body);
  writer.line("#include \"team.cuh\"\nnamespace feeding {");
  write_normalization(writer, norm, kThreads, held_items(norm, kThreads));
  writer.line("#include \"normalization.cuh\"\n}");
}

/// With followers, the body hands its result on, and the first of them stores that.
std::vector<Follower> followers_of(const StepContext& context) {
  if (context.followers.empty()) {
    return {};
  }
  const fusion::Kernel& body = context.step.body;
  fusion::Instruction store = body.code.back();
  store.operands = {0};
  const fusion::Instruction result{.kind = fusion::Instruction::Kind::Anchor};
  std::vector<Follower> followers = {{.body = {body.rows, body.columns, {result, store}}}};
  for (const fusion::Step& step : context.followers) {
    std::optional<Follower> follower = as_follower(step, context.step);
    if (!follower) {
      throw ir::GraphError("A step cannot follow the product that it joins");
    }
    followers.push_back(std::move(*follower));
  }
  return followers;
}

void write_bodies(KernelWriter& writer, const fusion::Kernel& body,
                  const std::vector<Follower>& followers) {
  write_code(writer, "Body", followers.empty() ? body : without_store(body), 1);
  std::string list;
  for (std::size_t position = 0; position < followers.size(); ++position) {
    const Follower& follower = followers[position];
    const std::string name = ir::text("Body", position);
    write_code(writer, name, follower.body, 1);
    list += ir::text(position == 0 ? "" : ", ", "Follower<", name, ", ", follower.first_column,
                     ", ", follower.body.rows, ", ", follower.body.columns, ">");
  }
  writer.line("#define FOLLOWERS ", list);
}

}  // namespace

Launch gemv_kernel(const StepContext& context) {
  const fusion::Step& step = context.step;
  const std::vector<Follower> followers = followers_of(context);
  std::int64_t partner_distance = 0;
  for (const Follower& follower : followers) {
    partner_distance = std::max(partner_distance, follower.partner_distance);
  }
  const Division division = best_division(context, partner_distance);
  const std::int64_t shared_bytes = reserved_shared_bytes(context, division);

  KernelWriter writer = context.writer();
  writer.alias("Element", step.result.dtype);
  writer.size("kDepth", step.operands[0].dims[1]);
  writer.size("kOutputs", step.body.columns);
  writer.size("kPartnerDistance", partner_distance);
  writer.number("kChunkDepth", chunk_depth(step));
  writer.number("kTeam", division.team);
  writer.number("kBatch", division.batch);
  writer.number("kBlockSlots", division.block_slots);
  writer.number("kStages", division.stages);
  // Launches of one source share a module, and with it a limit on shared memory.
  writer.number("kSharedBytes", shared_bytes);
  writer.number("kUnit", division.unit);
  writer.size("kBlocks", division.blocks);
  writer.flag("kNextMayStartEarly", context.next_may_start_early);
  write_quantization(writer, step);
  if (!is_quantized(step)) {
    writer.operand("weights", step.operands[1]);
  }
  write_input(writer, context);
  write_bodies(writer, step.body, followers);
  Launch launch = writer.finish(ir::op_name(context.anchor()), "gemv.cuh",
                                {.blocks = division.blocks,
                                 .threads = kThreads,
                                 .shared_bytes = shared_bytes,
                                 .resident_blocks = 2});
  launch.variant =
      ir::text("depth ", step.operands[0].dims[1], ", team ", division.team, ", batch ",
               division.batch, ", stages ", division.stages, " of ", division.steps);
  return launch;
}

}  // namespace envoi::cuda
