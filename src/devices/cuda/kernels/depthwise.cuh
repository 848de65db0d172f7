// A large depthwise convolution. A thread takes one group of channels at kPositions neighbours in a
// line, which share what it loads. A line has kStrips such strips. Filter is as in window.cuh.

#include "geometry.cuh"

constexpr int kLineTaps = WidthAxis::kWindow;
/// The inputs in one line that a strip's windows cover.
constexpr int kSpan = (kPositions - 1) * WidthAxis::kStride + kLineTaps;

INLINE void run(const Arguments& arguments) {
  constexpr count_t kGroups = kChannels / kWidth;
  const count_t own_item = count_t(blockIdx.x) * kThreads + threadIdx.x;
  const count_t item = lesser<count_t>(own_item, kTotal - 1);
  const index_t group = item % kGroups;
  const index_t first = index_t(item / kGroups % kStrips) * kPositions;
  const index_t first_row = index_t(item / kGroups / kStrips) * kLineOutputs + first;
  const Point origin = window_origin(arguments, first_row);
  const Element* input = arguments.input + group * kWidth * kChannelPitch;

  await_inputs();
  Number totals[kPositions][kWidth] = {};
#pragma unroll kLinesTogether
  for (int first_tap = 0; first_tap < kTaps; first_tap += kLineTaps) {
    const Point line = tap_distance(arguments, first_tap);
    const bool has_line = is_inside<DepthAxis>(arguments, origin.depth + line.depth) &
                          is_inside<HeightAxis>(arguments, origin.height + line.height);
    Pack<Element, kWidth> packs[kSpan] = {};
    UNROLL for (int i = 0; i < kSpan; ++i) {
      // The last strip may hang over even where there is no padding.
      if (has_line && count_t(origin.width + i) < count_t(WidthAxis::inputs(arguments))) {
        const index_t start = origin.offset + line.offset;
        packs[i] = load_pack<kWidth>(input + start + i * WidthAxis::pitch(arguments));
      }
    }
    Number weights[kLineTaps][kWidth];
    UNROLL for (int tap = 0; tap < kLineTaps; ++tap) {
      evaluate<Filter>(arguments, first_tap + tap, group, weights[tap]);
    }
    // Each input is widened once, and then meets every window that it lies in.
    UNROLL for (int i = 0; i < kSpan; ++i) {
      UNROLL for (int position = 0; position < kPositions; ++position) {
        const int tap = i - position * WidthAxis::kStride;
        UNROLL for (int lane = 0; lane < kWidth; ++lane) {
          if (tap >= 0 && tap < kLineTaps) {
            totals[position][lane] =
                fma(packs[i][lane], weights[tap][lane], totals[position][lane]);
          }
        }
      }
    }
  }

  const int count = kRagged ? lesser<index_t>(kLineOutputs - first, kPositions) : kPositions;
  Body bodies[kPositions];
  UNROLL for (int position = 0; position < kPositions; ++position) {
    const index_t row = first_row + lesser(position, count - 1);
    bodies[position].prefetch(arguments, row, group);
    bodies[position].fetch(arguments, row, group);
  }
  UNROLL for (int position = 0; position < kPositions; ++position) {
    if (own_item < kTotal && position < count) {
      bodies[position].finish(arguments, first_row + position, group, totals[position]);
    }
  }
}
