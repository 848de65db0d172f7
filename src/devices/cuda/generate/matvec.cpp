#include <algorithm>
#include <limits>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/follower.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"

namespace envoi::cuda {
namespace {

constexpr int kWarp = 32;
#define kThreads knob("X_THREADS", 256)

/// How kernels/matvec.cuh divides its work, under the names that it explains.
struct Division {
  int team = kWarp;
  int batch = 1;
  std::int64_t block_slots = 1;
  std::int64_t steps = 1;
  std::int64_t stages = 1;
  std::int64_t shared_bytes = 0;
  /// Roughly how many a thread runs.
  std::int64_t instructions = std::numeric_limits<std::int64_t>::max();
};

Division divide(const StepContext& context, int team, int batch, bool has_partners) {
  const fusion::Step& step = context.step;
  const Gpu& gpu = context.gpu;
  const fusion::View& vector = step.operands[0];
  const std::int64_t chunks = vector.dims[1] / chunk_depth(step);
  // A thread finishes each column of a block, so very many columns take several waves of blocks.
  const std::int64_t processors = gpu.multiprocessors * knob("X_BLOCKS", 100) / 100;
  const std::int64_t waves = divide_up(step.body.columns, processors * kThreads);
  const std::int64_t block_slots = round_up(divide_up(step.body.columns, waves * processors),
                                            std::max(batch, has_partners ? 2 : 1));
  const std::int64_t rounds = divide_up(block_slots, kThreads / team * batch);
  Division division{team, batch, block_slots, rounds * divide_up(chunks, team)};

  const auto chunk_bytes = static_cast<std::int64_t>(chunk_depth(step) * dtype_size(vector.dtype));
  const std::int64_t vector_bytes = round_up(chunks, 8) * chunk_bytes + 128;
  const std::int64_t fixed_bytes = vector_bytes + round_up(team / kWarp * block_slots * 4, 16);
  const std::int64_t stage_bytes = batch * kThreads * (16 + 4 * (std::ssize(step.operands) - 2));
  // Half of the shared memory is left for the next kernel, and a little for the norm.
  const std::int64_t room = std::min<std::int64_t>(knob("X_RING", 1000) << 10,
      gpu.shared_bytes_each(gpu.overlaps_launches() ? 2 : 1) - 2 * kThreads * 4 - fixed_bytes);
  division.stages = std::min(division.steps, room / stage_bytes);
  division.shared_bytes = fixed_bytes + division.stages * stage_bytes;

  if (division.stages >= std::min<std::int64_t>(division.steps, 3)) {
    const std::int64_t each_column = chunk_depth(step) * (is_quantized(step) ? 3 : 2) + 8;
    division.instructions = division.steps * (20 + chunk_depth(step) + batch * each_column) +
                            rounds * (20 + 12 * batch) + team / kWarp * 4;
  }
  return division;
}

Division best_division(const StepContext& context, std::int64_t partner_distance) {
  Division best = divide(context, kWarp, 1, partner_distance != 0);
  for (int batch = 1; batch <= knob("X_BATCH", 4); batch *= 2) {
    // Each batch must have its columns in the same pattern.
    const bool is_even = context.step.body.columns % batch == 0 &&
                         (partner_distance <= 1 || 2 * partner_distance % batch == 0);
    for (int team = kWarp; is_even && team <= kThreads; team *= 2) {
      const Division division = divide(context, team, batch, partner_distance != 0);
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
  write_normalization(writer, norm, kThreads);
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
    list += ir::text(position == 0 ? "" : ", ", "Follower<", name, ", ", follower.first_column, ", ",
                     follower.body.rows, ", ", follower.body.columns, ">");
  }
  writer.line("#define FOLLOWERS ", list);
}

}  // namespace

Launch matvec_kernel(const StepContext& context) {
  const fusion::Step& step = context.step;
  const std::vector<Follower> followers = followers_of(context);
  std::int64_t partner_distance = 0;
  for (const Follower& follower : followers) {
    partner_distance = std::max(partner_distance, follower.partner_distance);
  }
  const Division division = best_division(context, partner_distance);

  // The kernel's arrays take sizes that the compiler knows.
  Gpu fixed = context.gpu;
  fixed.any_size = false;
  KernelWriter writer(context.schedule, fixed);
  writer.alias("Element", step.result.dtype);
  writer.size("kDepth", step.operands[0].dims[1]);
  writer.size("kOutputs", step.body.columns);
  writer.size("kPartnerDistance", partner_distance);
  writer.number("kChunkDepth", chunk_depth(step));
  writer.number("kTeam", division.team);
  writer.number("kBatch", division.batch);
  writer.number("kBlockSlots", division.block_slots);
  writer.number("kStages", division.stages);
  writer.number("kSharedBytes", division.shared_bytes);
  writer.condition("X_EVICT", knob("X_EVICT", 1));
  writer.line("#define X_RELEASE ", std::max<std::int64_t>(knob("X_EARLY", 0) ? -1 : 0, division.steps - 1 - division.stages * knob("X_LEAD", 100) / 100 - knob("X_EARLY", 0) * 100000));
  write_quantization(writer, step);
  if (!is_quantized(step)) {
    writer.operand("weights", step.operands[1]);
  }
  write_input(writer, context);
  write_bodies(writer, step.body, followers);
  Launch launch = writer.finish(ir::op_name(context.anchor()), "matvec.cuh",
                                {.blocks = divide_up(step.body.columns, division.block_slots),
                                 .threads = kThreads,
                                 .shared_bytes = division.shared_bytes,
                                 .resident_blocks = 2});
  launch.variant = ir::text("depth ", step.operands[0].dims[1], ", team ", division.team, ", batch ",
                            division.batch, ", stages ", division.stages, " of ", division.steps);
  return launch;
}

}  // namespace envoi::cuda
