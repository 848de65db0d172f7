#include "devices/cpu/halves.h"

#include <vector>

#include "devices/cpu/step.h"

namespace envoi::cpu {
namespace {

using bound::Instruction;

std::vector<bool> choose_widened(const bound::Schedule& schedule) {
  std::vector<bool> widened(schedule.buffers.size());
  const auto offer = [&](fusion::BufferId id) {
    const bound::Buffer& buffer = schedule.buffers[id];
    widened[id] = buffer.kind == bound::Buffer::Kind::Temporary && ir::is_half(buffer.dtype);
  };
  for (const bound::Step& step : schedule.steps) {
    if (slides_or_multiplies(step)) {
      offer(step.operands[0].buffer);
      offer(step.target());
    }
  }
  // A scatter must round each time that it combines.
  for (const bound::Step& step : schedule.steps) {
    widened[step.target()] = widened[step.target()] && !step.scatters;
  }
  return widened;
}

void widen_accesses(bound::Kernel& kernel, const std::vector<bool>& widened) {
  Instruction& last = kernel.code.back();
  if (last.kind == Instruction::Kind::Store && widened[last.buffer]) {
    const Instruction rounding{
        .kind = Instruction::Kind::Cast, .operands = last.operands, .storage = last.storage};
    last.operands = {static_cast<int>(kernel.code.size()) - 1};
    kernel.code.insert(kernel.code.end() - 1, rounding);
  }
  for (Instruction& instruction : kernel.code) {
    if (instruction.buffer >= 0 && widened[instruction.buffer]) {
      instruction.storage = DType::Float32;
    }
  }
}

}  // namespace

void widen_half_temporaries(bound::Schedule& schedule) {
  const std::vector<bool> widened = choose_widened(schedule);
  for (std::size_t id = 0; id < widened.size(); ++id) {
    if (widened[id]) {
      schedule.buffers[id].dtype = DType::Float32;
    }
  }
  for (bound::Step& step : schedule.steps) {
    for (bound::View& view : step.operands) {
      view.dtype = widened[view.buffer] ? DType::Float32 : view.dtype;
    }
    if (auto& prologue = step.prologue) {
      widen_accesses(*prologue, widened);
    }
    widen_accesses(step.body, widened);
  }
}

}  // namespace envoi::cpu
