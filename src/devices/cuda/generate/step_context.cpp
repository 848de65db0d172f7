#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/route.h"

namespace envoi::cuda {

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

KernelWriter StepContext::writer() const {
  KernelWriter result(schedule, gpu, conditions);
  if (route_of(step) == Route::GroupNorm ||
      (step.anchor && std::holds_alternative<ir::Convolution>(*step.anchor))) {
    result.pass_pitches();
  }
  return result;
}

const ir::Op& StepContext::anchor() const {
  return anchor_of(step);
}

const fusion::Kernel& StepContext::prologue() const {
  return prologue_of(step);
}

}  // namespace envoi::cuda
