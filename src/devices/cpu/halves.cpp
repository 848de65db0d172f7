#include "devices/cpu/halves.h"

#include <vector>

#include "devices/cpu/step.h"
#include "devices/cpu/steps/window_table.h"

namespace envoi::cpu {
namespace {

using bound::Instruction;

std::vector<bool> choose_widened(const bound::Schedule& schedule, const Kernels& kernels) {
  std::vector<bool> widened(schedule.buffers.size());
  const auto offer = [&](fusion::BufferId id) {
    const bound::Buffer& buffer = schedule.buffers[id];
    widened[id] = buffer.kind == bound::Buffer::Kind::Temporary && ir::is_half(buffer.dtype);
  };
  for (const bound::Step& step : schedule.steps) {
    if (slides_or_multiplies(step) && !reads_bfloat16(step, kernels)) {
      offer(step.operands[0].buffer);
      offer(step.target());
    }
  }
  for (const bound::Step& step : schedule.steps) {
    // A scatter must round each time that it combines.
    widened[step.target()] = widened[step.target()] && !step.scatters;
    if (reads_bfloat16(step, kernels) || attends_in_pairs(step, kernels)) {
      for (const bound::View& view : step.operands) {
        widened[view.buffer] = false;
      }
    }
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

bool reads_bfloat16(const bound::Step& step, const Kernels& kernels) {
  const auto* convolution = anchor_if<ir::Convolution>(step);
  if (!kernels.multiplies_pairs || step.result.dtype != DType::BFloat16 ||
      (convolution == nullptr && anchor_if<ir::Matmul>(step) == nullptr)) {
    return false;
  }
  const bound::View& input = step.operands[0];
  const std::int64_t channels = input.dims.back();
  const std::int64_t groups = convolution != nullptr ? convolution->groups : 1;
  if (convolution != nullptr && is_depthwise(step)) {
    return suits_depthwise_lines(step);
  }
  if (convolution == nullptr) {
    return channels % 2 == 0 && input.strides.end()[-2] % 2 == 0;
  }
  const Windows windows(step);
  if (windows.is_pointwise()) {
    return channels / groups % 2 == 0 && windows.last().pitch % 2 == 0;
  }
  return channels / groups % 2 == 0 ||
         WindowTable(windows, channels, groups, DType::BFloat16).copies();
}

void widen_half_temporaries(bound::Schedule& schedule, const Kernels& kernels) {
  const std::vector<bool> widened = choose_widened(schedule, kernels);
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
