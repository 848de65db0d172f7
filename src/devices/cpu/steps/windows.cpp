#include "devices/cpu/steps/windows.h"

#include <algorithm>

namespace envoi::cpu {

Windows::Windows(const bound::Step& step)
    : images_(step.operands[0].dims[0]), image_pitch_(step.operands[0].strides[0]) {
  const bound::View& input = step.operands[0];
  for (std::size_t i = 0; i + 2 < input.dims.size(); ++i) {
    Axis axis{input.dims[i + 1], input.strides[i + 1], step.result.shape[i + 1].value()};
    const auto place = [&](const auto& op, std::int64_t taps) {
      axis.taps = taps;
      axis.stride = op.strides[i];
      axis.before = op.before[i].value();
      axis.dilation = op.dilations[i];
    };
    if (const auto* pool = anchor_if<ir::Pool>(step)) {
      place(*pool, pool->window[i]);
    } else {
      place(anchor_of<ir::Convolution>(step), step.operands[1].dims[i + 1]);
      axis.input_dilation = anchor_of<ir::Convolution>(step).input_dilations[i];
    }
    axes_.push_back(axis);
  }
  if (axes_.empty()) {
    axes_.push_back({.pitch = image_pitch_});
  }
  for (std::size_t i = 0; i + 1 < axes_.size(); ++i) {
    outer_taps_ *= axes_[i].taps;
  }
}

void Windows::find_input_lines(std::int64_t line, std::int64_t* starts) const {
  starts[0] = 0;
  std::int64_t count = 1;
  for (auto axis = axes_.rbegin() + 1; axis != axes_.rend(); ++axis) {
    const std::int64_t output = line % axis->outputs;
    line /= axis->outputs;
    // Tap 0 comes last, as it overwrites what the others read.
    for (std::int64_t tap = axis->taps - 1; tap >= 0; --tap) {
      const std::int64_t position = axis->position(output, tap);
      for (std::int64_t i = 0; i < count; ++i) {
        const bool inside = position >= 0 && starts[i] >= 0;
        starts[tap * count + i] = inside ? starts[i] + position * axis->pitch : -1;
      }
    }
    count *= axis->taps;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    starts[i] += starts[i] >= 0 ? line * image_pitch_ : 0;
  }
}

Range Windows::input_pixels(Range pixels) const {
  const Axis& axis = axes_[0];
  // The first input pixel of the line `beyond` lines past the one under a tap.
  const auto line_start = [&](std::int64_t pixel, std::int64_t tap, std::int64_t beyond) {
    const std::int64_t line = pixel / last().outputs;
    const std::int64_t place =
        line % axis.outputs * axis.stride + tap * axis.dilation - axis.before;
    const std::int64_t position =
        std::clamp<std::int64_t>(place / axis.input_dilation + beyond, 0, axis.size);
    return (line / axis.outputs * axis.size + position) * last().size;
  };
  return {line_start(pixels.begin, 0, 0), line_start(pixels.end - 1, axis.taps - 1, 1)};
}

bool Windows::is_pointwise() const {
  std::int64_t pitch = last().pitch;
  for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
    const bool plain = axis->taps == 1 && axis->stride == 1 && axis->before == 0 &&
                       axis->input_dilation == 1 && axis->outputs == axis->size;
    if (!plain || (axis->size > 1 && axis->pitch != pitch)) {
      return false;
    }
    pitch *= axis->size;
  }
  return images_ == 1 || image_pitch_ == pitch;
}

}  // namespace envoi::cpu
