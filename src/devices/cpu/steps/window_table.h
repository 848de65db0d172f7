#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "devices/cpu/step.h"
#include "devices/cpu/steps/windows.h"

namespace envoi::cpu {

/// Makes a convolution's input the left operand of a product without copying it: for each output
/// pixel of a block, a table points at the channels under each tap.
class WindowTable {
 public:
  WindowTable(Windows windows, std::int64_t channels, std::int64_t groups);

  [[nodiscard]] std::int64_t taps() const {
    return joins_taps_ ? windows_.outer_taps() : windows_.taps();
  }

  /// Makes room for blocks of up to so many pixels.
  void reserve(std::int64_t pixels, Planner& planner);

  const float* const* fill(Call& call, int thread, const float* input, std::int64_t first,
                           std::int64_t pixels) const;

 private:
  const float* join_taps(const float* line, std::int64_t pixel, float*& patches) const;

  Windows windows_;
  std::int64_t channels_;
  /// With few channels, the taps along the last axis are one longer tap, as they are in memory.
  bool joins_taps_;
  /// What the padding points at.
  std::vector<float> zeros_;
  std::size_t table_ = 0;
  std::size_t lines_ = 0;
  std::size_t patches_ = 0;
};

}  // namespace envoi::cpu
