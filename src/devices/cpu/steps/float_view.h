#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "devices/cpu/step.h"

namespace envoi::cpu {

/// The whole of a constant of float32 or a half type, as float32.
const float* constant_floats(const ir::WeightPtr& weight, Planner& planner);

/// Whether no element of such a constant is infinite or NaN.
bool is_finite(const ir::WeightPtr& weight, Planner& planner);

/// An operand as float32, with the strides of its view. Halves are converted before the step runs.
class FloatView {
 public:
  FloatView(const bound::View& view, Planner& planner);

  /// The view's first element.
  const float* prepare(Call& call) const;

 private:
  const bound::View* view_;
  const Kernels* kernels_;
  const float* constant_ = nullptr;
  /// From the view's first element to its last.
  std::int64_t span_ = 1;
  std::size_t converted_ = 0;
  int threads_ = 1;
};

/// The first operand of a step: as it is stored if the step `reads_bfloat16`, and else as float32.
class StepInput {
 public:
  StepInput(const bound::Step& step, Planner& planner);

  [[nodiscard]] DType dtype() const { return floats_ ? DType::Float32 : DType::BFloat16; }
  /// The view's first element.
  const std::byte* prepare(Call& call) const;

 private:
  const bound::View* view_;
  std::optional<FloatView> floats_;
};

}  // namespace envoi::cpu
