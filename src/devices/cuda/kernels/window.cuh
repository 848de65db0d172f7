// A pool or a depthwise convolution. A thread takes one group of channels at one position. Filter
// gives the weights, with a row for each tap.

#include "geometry.cuh"

/// Taps whose loads are in flight together.
constexpr int kBatch = kTaps <= 9 ? kTaps : lesser<int>(WidthAxis::kWindow, 8);

INLINE void run(const Arguments& arguments) {
  constexpr count_t kGroups = kChannels / kWidth;
  const count_t total = kRows * kGroups;
  const count_t own_item = count_t(blockIdx.x) * kThreads + threadIdx.x;
  const count_t item = lesser(own_item, total - 1);
  const index_t row = item / kGroups;
  const index_t group = item % kGroups;
  const Point origin = window_origin(arguments, row);
  const Element* input = arguments.input + group * kWidth * kChannelPitch;

  Body body;
  Filter filters[kBatch];
  body.prefetch(arguments, row, group);
  UNROLL for (int i = 0; i < kBatch; ++i) {
    filters[i].prefetch(arguments, i, group);
  }
  await_inputs();
  body.fetch(arguments, row, group);

  Number totals[kWidth];
  UNROLL for (Number& sum : totals) {
    sum = identity();
  }
  NO_UNROLL for (int first = 0; first < kTaps; first += kBatch) {
    Pack<Element, kWidth> packs[kBatch];
    bool inside[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const int tap = lesser(first + i, kTaps - 1);
      const Point distance = tap_distance(arguments, tap);
      inside[i] = first + i < kTaps && is_inside(arguments, origin, distance);
      packs[i] = {};
      if (inside[i]) {
        packs[i] = load_pack<kWidth>(input + (origin.offset + distance.offset));
      }
      if (first > 0) {
        filters[i].prefetch(arguments, tap, group);
      }
      filters[i].fetch(arguments, tap, group);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      Number weights[kWidth];
      filters[i].finish(arguments, lesser(first + i, kTaps - 1), group, weights);
      UNROLL for (int lane = 0; lane < kWidth; ++lane) {
#if HAS_FILTER
        if (kTaps % kBatch == 0 || first + i < kTaps) {
          totals[lane] = fma(packs[i][lane], weights[lane], totals[lane]);
        }
#else
        totals[lane] = inside[i] ? combine(totals[lane], packs[i][lane]) : totals[lane];
#endif
      }
    }
  }
  if (own_item < total) {
    body.finish(arguments, row, group, totals);
  }
}
