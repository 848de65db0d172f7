#include "devices/cpu/steps/window_table.h"

#include <algorithm>
#include <utility>

#include "devices/cpu/steps/float_view.h"

namespace envoi::cpu {

WindowTable::WindowTable(Windows windows, std::int64_t channels, std::int64_t groups, DType dtype)
    : windows_(std::move(windows)),
      channels_(channels),
      element_bytes_(static_cast<std::int64_t>(dtype_size(dtype))),
      patch_(round_up(windows_.taps() * channels, dtype == DType::Float32 ? 1 : 2)) {
  constexpr std::int64_t kShortestTapBytes = 64;
  const Windows::Axis& axis = windows_.last();
  copies_ = groups == 1 && channels * element_bytes_ < kShortestTapBytes &&
            axis.pitch == channels && axis.dilation == 1 && axis.input_dilation == 1;
  zeros_.resize(channels * (copies_ ? axis.taps : 1));
}

void WindowTable::skip_wide_padding(const ir::WeightPtr& weight, Planner& planner) {
  const auto is_wide = [](const Windows::Axis& axis) { return axis.before > (axis.size - 1) / 4; };
  skips_ = weight && !copies_ && std::ranges::any_of(windows_.axes(), is_wide) &&
           is_finite(weight, planner);
}

void WindowTable::reserve(std::int64_t pixels, Planner& planner) {
  table_ = planner.each_thread.reserve(pixels * taps() * sizeof(float*));
  lines_ = planner.each_thread.reserve(windows_.outer_taps() * sizeof(std::int64_t));
  if (copies_) {
    copy_ = planner.kernels.copy(element_bytes_);
    patches_ = planner.each_thread.reserve(pixels * patch_ * element_bytes_);
  }
}

const float* const* WindowTable::fill(Call& call, int thread, const void* input, std::int64_t first,
                                      std::int64_t pixels) const {
  const std::int64_t width = windows_.last().outputs;
  const std::int64_t patch = patch_ * element_bytes_;
  const auto* bytes = static_cast<const std::byte*>(input);
  auto* table = call.scratch<const float*>(thread, table_);
  auto* lines = call.scratch<std::int64_t>(thread, lines_);
  auto* patches = call.scratch(thread, patches_);
  for (std::int64_t done = 0; done < pixels;) {
    const std::int64_t start = (first + done) % width;
    const std::int64_t end = std::min(width, start + pixels - done);
    windows_.find_input_lines((first + done) / width, lines);
    if (copies_) {
      copy(patches + done * patch, bytes, lines, start, end);
    } else {
      point(table + done * taps(), bytes, lines, start, end);
    }
    done += end - start;
  }
  for (std::int64_t pixel = 0; pixel < pixels && copies_; ++pixel) {
    table[pixel] = reinterpret_cast<const float*>(patches + pixel * patch);
  }
  if (copies_ && patch_ > windows_.taps() * channels_) {
    copy_(patches + patch - element_bytes_, {patch_, 1}, zeros_.data(), {0, 1}, pixels, 1);
  }
  return table;
}

void WindowTable::point(const float** table, const std::byte* input, const std::int64_t* lines,
                        std::int64_t start, std::int64_t end) const {
  const Windows::Axis axis = windows_.last();
  for (std::int64_t pixel = start; pixel < end; ++pixel) {
    for (const std::int64_t line : std::span(lines, windows_.outer_taps())) {
      for (std::int64_t tap = 0; tap < axis.taps; ++tap) {
        const std::int64_t position = line >= 0 ? axis.position(pixel, tap) : -1;
        const std::int64_t offset = (line + position * axis.pitch) * element_bytes_;
        *table++ = position >= 0 ? reinterpret_cast<const float*>(input + offset) : zeros_.data();
      }
    }
  }
}

void WindowTable::copy(std::byte* patches, const std::byte* input, const std::int64_t* lines,
                       std::int64_t start, std::int64_t end) const {
  const Windows::Axis& axis = windows_.last();
  const std::int64_t run = axis.taps * channels_;
  const Strides to_strides = {patch_, 1};
  for (std::int64_t pixel = start, count = 0; pixel < end; pixel += count) {
    count = std::clamp<std::int64_t>(axis.whole_windows_from(pixel), 1, end - pixel);
    const std::int64_t first = pixel * axis.stride - axis.before;
    const std::int64_t skipped = std::max<std::int64_t>(-first, 0) * channels_;
    const std::int64_t inside = std::min(axis.taps, axis.size - first) * channels_ - skipped;
    std::byte* to = patches + (pixel - start) * patch_ * element_bytes_;
    for (const std::int64_t line : std::span(lines, windows_.outer_taps())) {
      if (line < 0 || inside < run) {
        copy_(to, to_strides, zeros_.data(), {0, 1}, count, run);
      }
      if (line >= 0 && inside > 0) {
        copy_(to + skipped * element_bytes_, to_strides,
              input + (line + first * channels_ + skipped) * element_bytes_,
              {axis.stride * channels_, 1}, count, inside);
      }
      to += run * element_bytes_;
    }
  }
}

}  // namespace envoi::cpu
