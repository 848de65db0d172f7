#include "devices/cpu/steps/window_table.h"

#include <algorithm>
#include <utility>

namespace envoi::cpu {

WindowTable::WindowTable(Windows windows, std::int64_t channels, std::int64_t groups)
    : windows_(std::move(windows)), channels_(channels) {
  const Windows::Axis& axis = windows_.last();
  joins_taps_ = groups == 1 && channels < 32 && axis.pitch == channels && axis.dilation == 1 &&
                axis.input_dilation == 1;
  zeros_.resize(channels * (joins_taps_ ? axis.taps : 1));
}

void WindowTable::reserve(std::int64_t pixels, Planner& planner) {
  table_ = planner.each_thread.reserve(pixels * taps() * sizeof(float*));
  lines_ = planner.each_thread.reserve(windows_.outer_taps() * sizeof(std::int64_t));
  if (joins_taps_) {
    patches_ = planner.each_thread.reserve(pixels * windows_.taps() * channels_ * sizeof(float));
  }
}

const float* const* WindowTable::fill(Call& call, int thread, const float* input,
                                      std::int64_t first, std::int64_t pixels) const {
  const Windows::Axis axis = windows_.last();
  auto* const table = call.scratch<const float*>(thread, table_);
  auto* lines = call.scratch<std::int64_t>(thread, lines_);
  auto* patches = call.scratch<float>(thread, patches_);
  const std::int64_t stride = taps();
  const std::int64_t inner_taps = joins_taps_ ? 1 : axis.taps;

  for (std::int64_t done = 0; done < pixels;) {
    const std::int64_t start = (first + done) % axis.outputs;
    const std::int64_t end = std::min(axis.outputs, start + pixels - done);
    windows_.find_input_lines((first + done) / axis.outputs, lines);
    for (std::int64_t tap = 0; tap < stride; ++tap) {
      const std::int64_t line = lines[tap / inner_taps];
      const std::int64_t inner_tap = tap % inner_taps;
      const float** entry = table + done * stride + tap;
      for (std::int64_t pixel = start; pixel < end; ++pixel, entry += stride) {
        if (line >= 0 && joins_taps_) {
          *entry = join_taps(input + line, pixel, patches);
        } else {
          const std::int64_t position = line >= 0 ? axis.position(pixel, inner_tap) : -1;
          *entry = position >= 0 ? input + line + position * axis.pitch : zeros_.data();
        }
      }
    }
    done += end - start;
  }
  return table;
}

/// A window that reaches into the padding is copied to a patch.
const float* WindowTable::join_taps(const float* line, std::int64_t pixel, float*& patches) const {
  const Windows::Axis& axis = windows_.last();
  const std::int64_t first = pixel * axis.stride - axis.before;
  if (first >= 0 && first + axis.taps <= axis.size) {
    return line + first * channels_;
  }
  const float* patch = patches;
  for (std::int64_t i = first * channels_; i < (first + axis.taps) * channels_; ++i) {
    *patches++ = i >= 0 && i < axis.size * channels_ ? line[i] : 0;
  }
  return patch;
}

}  // namespace envoi::cpu
