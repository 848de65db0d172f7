#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "devices/cpu/step.h"
#include "devices/cpu/steps/windows.h"

namespace envoi::cpu {

/// Makes a convolution's input the left operand of a product where it lies: for each output
/// pixel of a block, a table points at the channels under each tap.
class WindowTable {
 public:
  /// The table of a bfloat16 input points at pairs.
  WindowTable(Windows windows, std::int64_t channels, std::int64_t groups,
              DType dtype = DType::Float32);

  /// With few channels, taps are too short to pay. Each window is then copied to be a single tap,
  /// and filled up with a zero to whole pairs.
  [[nodiscard]] bool copies() const { return copies_; }
  [[nodiscard]] std::int64_t taps() const { return copies_ ? 1 : windows_.taps(); }
  /// Lets a product skip the padding, if there is much of it. Zero times a weight is zero only if
  /// that is finite.
  void skip_wide_padding(const ir::WeightPtr& weight, Planner& planner);
  /// What the table holds for a tap that may be skipped, or null.
  [[nodiscard]] const float* padding() const { return skips_ ? zeros_.data() : nullptr; }

  /// Makes room for blocks of up to so many pixels.
  void reserve(std::int64_t pixels, Planner& planner);

  const float* const* fill(Call& call, int thread, const void* input, std::int64_t first,
                           std::int64_t pixels) const;

 private:
  /// These two deal with the pixels of one line from `start` to `end`.
  void point(const float** table, const std::byte* input, const std::int64_t* lines,
             std::int64_t start, std::int64_t end) const;
  void copy(std::byte* patches, const std::byte* input, const std::int64_t* lines,
            std::int64_t start, std::int64_t end) const;

  Windows windows_;
  std::int64_t channels_;
  std::int64_t element_bytes_;
  /// The elements of a copied window.
  std::int64_t patch_;
  bool copies_;
  bool skips_ = false;
  Copy copy_ = nullptr;
  /// What the padding points at.
  std::vector<float> zeros_;
  std::size_t table_ = 0;
  std::size_t lines_ = 0;
  std::size_t patches_ = 0;
};

}  // namespace envoi::cpu
