#include "devices/cpu/steps/float_view.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "devices/cpu/halves.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {

const float* constant_floats(const ir::WeightPtr& weight, Planner& planner) {
  const ir::Type& type = weight->type;
  const auto convert = [&](std::byte* to, const std::byte* stored) {
    widen(planner.kernels, reinterpret_cast<float*>(to), stored, type.dtype, type.count());
  };
  return reinterpret_cast<const float*>(
      type.dtype == DType::Float32
          ? planner.weights.stored(weight)
          : planner.weights.derived(weight, WeightForms::Form::Float, {},
                                    type.count() * sizeof(float), convert));
}

bool is_finite(const ir::WeightPtr& weight, Planner& planner) {
  const ir::Type& type = weight->type;
  const auto inspect = [&](std::byte* verdict, const std::byte* stored) {
    std::vector<float> values(type.count());
    widen(planner.kernels, values.data(), stored, type.dtype, type.count());
    const bool finite = std::ranges::all_of(values, [](float x) { return std::isfinite(x); });
    *verdict = static_cast<std::byte>(finite);
  };
  return *planner.weights.derived(weight, WeightForms::Form::IsFinite, {}, 1, inspect) !=
         std::byte{0};
}

FloatView::FloatView(const bound::View& view, Planner& planner)
    : view_(&view), kernels_(&planner.kernels) {
  if (const ir::WeightPtr& weight = planner.weight(view.buffer)) {
    constant_ = constant_floats(weight, planner) + view.offset;
  } else if (view.dtype != DType::Float32) {
    for (std::size_t axis = 0; axis < view.dims.size(); ++axis) {
      span_ += (view.dims[axis] - 1) * view.strides[axis];
    }
    converted_ = planner.shared.reserve(span_ * sizeof(float));
    threads_ = planner.threads_for(0.5 * static_cast<double>(span_));
  }
}

const float* FloatView::prepare(Call& call) const {
  if (constant_ != nullptr) {
    return constant_;
  }
  if (view_->dtype == DType::Float32) {
    return call.buffer<float>(view_->buffer) + view_->offset;
  }
  constexpr std::int64_t kChunk = 4096;
  auto* floats = call.shared<float>(converted_);
  const auto* halves = call.buffer<std::uint16_t>(view_->buffer) + view_->offset;
  parallel(threads_, divide_up(span_, kChunk), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) {
      const std::int64_t first = *task * kChunk;
      widen(*kernels_, floats + first, halves + first, view_->dtype,
            std::min(kChunk, span_ - first));
    }
  });
  return floats;
}

StepInput::StepInput(const bound::Step& step, Planner& planner) : view_(step.operands.data()) {
  if (reads_bfloat16(step, planner.kernels)) {
    planner.use(view_->buffer);
  } else {
    floats_.emplace(*view_, planner);
  }
}

const std::byte* StepInput::prepare(Call& call) const {
  if (floats_) {
    return reinterpret_cast<const std::byte*>(floats_->prepare(call));
  }
  return call.buffer(view_->buffer) + view_->offset * sizeof(std::uint16_t);
}

}  // namespace envoi::cpu
