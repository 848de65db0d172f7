#include <algorithm>
#include <array>

#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

using Op = ir::Recurrence;

constexpr int kThreads = 128;
/// What a thread holds of its column. With more, each token would take it longer.
constexpr std::int64_t kRowsOfThread = 16;
/// A block stages the queries and the keys of up to so many tokens, or so many numbers of each.
constexpr std::int64_t kMostChunkTokens = 16;
constexpr std::int64_t kMostChunkNumbers = 2048;

}  // namespace

Launch recurrence_kernel(const StepContext& context) {
  const fusion::Step& step = context.step;
  const auto* paged = std::get_if<ir::PagedRecurrence>(&context.anchor());
  const ir::Shape& states = step.operands[Op::kStates].dims;
  const std::int64_t key_size = states[1].value();
  const int team = power_of_two(divide_up(key_size, kRowsOfThread), 1, 32);
  const std::int64_t padded_size = round_up(key_size, std::int64_t{4} * team);

  KernelWriter writer = context.writer();
  constexpr std::array kNames = {"queries", "keys",   "values", "decay",
                                 "beta",    "states", "spans",  "slots"};
  for (std::size_t operand = 0; operand < step.operands.size(); ++operand) {
    writer.operand(kNames.at(operand), step.operands[operand]);
  }
  writer.operand("results", fusion::View{.buffer = step.target(),
                                         .dims = step.result.shape,
                                         .strides = ir::row_major_strides(step.result.shape)});
  const auto write_pitches = [&](std::string_view name, Op::Operand operand) {
    const fusion::View& view = step.operands[operand];
    for (std::size_t axis = 0; axis < view.dims.size(); ++axis) {
      writer.size(ir::text(name, axis), view.dims[axis] == 1 ? 0 : view.strides[axis]);
    }
  };
  write_pitches("kQueryPitch", Op::kQueries);
  write_pitches("kKeyPitch", Op::kKeys);
  write_pitches("kValuePitch", Op::kValues);
  write_pitches("kDecayPitch", Op::kDecay);
  write_pitches("kBetaPitch", Op::kBeta);
  writer.condition("IS_PAGED", paged != nullptr);
  writer.flag("kIsDelta",
              paged != nullptr ? paged->is_delta : std::get<Op>(context.anchor()).is_delta);
  writer.flag("kDecayHasRows", step.operands[Op::kDecay].dims[1] != 1);
  writer.flag("kIsInChunks",
              is_in_chunks(step.operands[Op::kQueries]) && is_in_chunks(step.operands[Op::kKeys]));
  writer.size("kTokens", step.operands[Op::kValues].dims[0]);
  writer.number("kKeySize", key_size);
  writer.number("kPaddedSize", padded_size);
  writer.size("kHeads", states[2]);
  writer.size("kHeadsPerGroup", floor_divide(states[2], step.operands[Op::kKeys].dims[1]));
  writer.size("kValueSize", states[3]);
  writer.number("kTeam", team);
  writer.number("kChunkTokens",
                std::clamp<std::int64_t>(kMostChunkNumbers / padded_size, 1, kMostChunkTokens));
  const ir::Size spans = paged != nullptr ? step.operands[Op::kSlots].dims[0] : 1;
  return writer.finish("recurrence", "recurrence.cuh",
                       {.blocks = spans * states[2] * divide_up(states[3], kThreads / team),
                        .threads = kThreads,
                        .resident_blocks = 4});
}

}  // namespace envoi::cuda
