// A convolution whose groups have too few channels to fill a tile of the tensor cores. A thread
// takes kWidth outputs of one group at kPositions positions, which share the weights that it loads.
// Filter gives those, with a row for each tap and input channel.

#include "geometry.cuh"

using Totals = float[kPositions][kWidth];

/// Adds the products of one tap. `input` points to the group's first channel.
INLINE void add_tap(const Arguments& arguments, const Element* input,
                    const Point (&origins)[kPositions], int tap, index_t group, Totals& totals) {
  const Point distance = tap_distance(arguments, tap);
  UNROLL for (int first = 0; first < kGroupInputs; first += kInputWidth) {
    Pack<Element, kInputWidth> packs[kPositions] = {};
    UNROLL for (int i = 0; i < kPositions; ++i) {
      if (is_inside(arguments, origins[i], distance)) {
        packs[i] = load_pack<kInputWidth>(input + (origins[i].offset + distance.offset + first));
      }
    }
    UNROLL for (int channel = 0; channel < kInputWidth; ++channel) {
      float weights[kWidth];
      evaluate<Filter>(arguments, tap * kGroupInputs + first + channel, group, weights);
      UNROLL for (int i = 0; i < kPositions; ++i) {
        UNROLL for (int lane = 0; lane < kWidth; ++lane) {
          totals[i][lane] = fma(packs[i][channel], weights[lane], totals[i][lane]);
        }
      }
    }
  }
}

INLINE void run(const Arguments& arguments) {
  constexpr count_t kItemsInRow = kColumns / kWidth;
  const count_t item = count_t(blockIdx.x) * kThreads + threadIdx.x;
  const index_t first_row = item / kItemsInRow * kPositions;
  const index_t group = item % kItemsInRow;
  const Element* input = arguments.input + group * kWidth / kGroupOutputs * kGroupInputs;
  Point origins[kPositions];
  UNROLL for (int i = 0; i < kPositions; ++i) {
    origins[i] = window_origin(arguments, lesser<index_t>(first_row + i, kRows - 1));
  }

  await_inputs();
  Totals totals = {};
  NO_UNROLL for (int first = 0; first < kTaps; first += kTapsTogether) {
    UNROLL for (int tap = 0; tap < kTapsTogether; ++tap) {
      add_tap(arguments, input, origins, first + tap, group, totals);
    }
  }
  UNROLL for (int i = 0; i < kPositions; ++i) {
    if (first_row + i < kRows) {
      evaluate<Body>(arguments, first_row + i, group, totals[i]);
    }
  }
}
