#pragma once

#include <cstdint>
#include <vector>

#include "devices/cpu/step.h"

namespace envoi::cpu {

/// Where the windows of a Convolution or Pool lie in its input. A line is a run of output pixels
/// along the last spatial axis, and the taps of a window are numbered in row-major order.
class Windows {
 public:
  struct Axis {
    std::int64_t size = 1;
    /// In the input's memory.
    std::int64_t pitch = 0;
    std::int64_t outputs = 1;
    std::int64_t taps = 1;
    std::int64_t stride = 1;
    std::int64_t before = 0;
    std::int64_t dilation = 1;
    std::int64_t input_dilation = 1;

    /// The input position under a tap, or -1 where there is none.
    [[nodiscard]] std::int64_t position(std::int64_t output, std::int64_t tap) const {
      std::int64_t place = output * stride + tap * dilation - before;
      if (input_dilation != 1) {
        place = place % input_dilation == 0 ? place / input_dilation : -1;
      }
      return place >= 0 && place < size ? place : -1;
    }

    /// How many windows in a row have an input position under every tap.
    [[nodiscard]] std::int64_t whole_windows_from(std::int64_t output) const {
      const std::int64_t last = position(output, taps - 1);
      const bool whole = input_dilation == 1 && position(output, 0) >= 0 && last >= 0;
      return whole ? (size - 1 - last) / stride + 1 : 0;
    }
  };

  explicit Windows(const bound::Step& step);

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }
  [[nodiscard]] const Axis& last() const { return axes_.back(); }
  /// The taps of a window, without the last axis.
  [[nodiscard]] std::int64_t outer_taps() const { return outer_taps_; }
  [[nodiscard]] std::int64_t taps() const { return outer_taps_ * last().taps; }

  /// For each outer tap of `line`, where its line of the input starts, or -1 in the padding.
  void find_input_lines(std::int64_t line, std::int64_t* starts) const;

  /// With two spatial axes: the whole lines of input pixels that some output pixels may read.
  [[nodiscard]] Range input_pixels(Range pixels) const;

  /// Whether output pixel p just reads the input at p * last().pitch.
  [[nodiscard]] bool is_pointwise() const;

 private:
  std::int64_t images_;
  std::int64_t image_pitch_;
  std::vector<Axis> axes_;
  std::int64_t outer_taps_ = 1;
};

}  // namespace envoi::cpu
