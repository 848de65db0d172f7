// A product of many rows by weights so few that a block keeps them all in shared memory. Memory
// bounds it, so the warps never wait for each other. Each loads the whole depth of 32 rows straight
// into registers, multiplies them by one strip of columns after another, and runs the body on the
// sums where they lie.

#include "geometry.cuh"
#include "team.cuh"
#include "tensor_core.cuh"

/// A lane has one of every 8 rows, and shares it with the other three of its quad.
constexpr int kParts = 4;
constexpr int kStepDepth = 32;
/// Of a strip, a lane has kShare neighbouring columns: two from each of its tiles.
constexpr int kStripTiles = kShare / 2;
constexpr int kStrips = divide_up(kColumns, 4 * kShare);
constexpr int kWeightChunks = kStrips * kSteps * kStripTiles * 32;
/// The elements of one load.
constexpr int kRun = kLeftInChunks ? 8 : 1;

using Left = uint32[kSteps][kParts][4];

/// Each tap of a padded axis has a bit, and kPastDepth is for what lies beyond the last.
template <class Axis>
constexpr int kTapBits = Axis::kPadded ? Axis::kWindow : 0;
constexpr int kFirstHeightBit = kTapBits<WidthAxis>;
constexpr int kFirstDepthBit = kFirstHeightBit + kTapBits<HeightAxis>;
constexpr uint32 kPastDepth = 1U << 31;

/// Where a window starts and which taps lie outside the input, or where a run lies in a window and
/// at which taps.
struct alignas(8) Place {
  index_t offset;
  uint32 taps;
};

INLINE Place* runs() {
  return reinterpret_cast<Place*>(shared_memory + kWeightChunks * 16);
}

template <class Axis>
INLINE uint32 bit_of_tap(index_t distance) {
  return Axis::kPadded ? 1U << uint32(distance / Axis::kDilation) : 0;
}

INLINE Place find_run(const Arguments& arguments, int depth) {
  if (depth >= kDepth) {
    return {0, kPastDepth};
  }
  const Point tap = tap_distance(arguments, depth / kChannels);
  const uint32 taps = bit_of_tap<WidthAxis>(tap.width) |
                      bit_of_tap<HeightAxis>(tap.height) << kFirstHeightBit |
                      bit_of_tap<DepthAxis>(tap.depth) << kFirstDepthBit;
  return {tap.offset + depth % kChannels * kChannelPitch, taps};
}

template <class Axis>
INLINE uint32 taps_outside(const Arguments& arguments, index_t origin) {
  uint32 taps = 0;
  UNROLL for (int tap = 0; tap < kTapBits<Axis>; ++tap) {
    taps |= is_inside<Axis>(arguments, origin + tap * Axis::kDilation) ? 0 : 1U << tap;
  }
  return taps;
}

INLINE Place find_window(const Arguments& arguments, index_t row) {
  const Point origin = window_origin(arguments, row);
  const uint32 taps = taps_outside<WidthAxis>(arguments, origin.width) |
                      taps_outside<HeightAxis>(arguments, origin.height) << kFirstHeightBit |
                      taps_outside<DepthAxis>(arguments, origin.depth) << kFirstDepthBit;
  return {origin.offset, taps | kPastDepth};
}

/// A step of a tile is 32 chunks, in the order in which `multiply` has the lanes read them.
INLINE void copy_weights(const Arguments& arguments) {
  NO_UNROLL for (uint32 slot = threadIdx.x; slot < kWeightChunks; slot += kThreads) {
    const int lane = slot % 32;
    const int tile = slot / 32 % kStripTiles;
    const int step = slot / 32 / kStripTiles % kSteps;
    const int strip = slot / 32 / kStripTiles / kSteps;
    const int in_tile = kLeftInChunks ? lane / 4 : lane % 8;
    const int column = (strip * 4 + in_tile / 2) * kShare + tile * 2 + in_tile % 2;
    const int depth = step * kStepDepth + (kLeftInChunks ? lane % 4 : lane / 8) * 8;
    copy_chunk(shared_address(shared_memory) + slot * 16,
               arguments.weights + (column * kRightColumnPitch + depth),
               column < kColumns && depth < kDepth);
  }
  commit_copies();
}

template <class Word>
INLINE Word load_run(const Arguments& arguments, const Place& window, const Place& run) {
  Word word = {};
  if ((window.taps & run.taps) == 0) {
    word = *reinterpret_cast<const Word*>(arguments.left + (window.offset + run.offset));
  }
  return word;
}

/// The order of a sum is free if both operands keep to it, so a lane takes a whole chunk of each
/// step if it can. Otherwise it takes the pairs that mma expects, which lie beside its neighbours'.
INLINE void load_left(const Arguments& arguments, index_t first_row, Left& left) {
  const int lane = threadIdx.x % 32;
  const Place own = find_window(arguments, lesser<index_t>(first_row + lane, kRows - 1));
  Place windows[kParts];
  UNROLL for (int part = 0; part < kParts; ++part) {
    const int row = part * 8 + lane / 4;
    windows[part] = {shuffle(own.offset, row), shuffle(own.taps, row)};
  }
  UNROLL for (int step = 0; step < kSteps; ++step) {
    UNROLL for (int word = 0; word < 4; word += kLeftInChunks ? 4 : 1) {
      const Place* run =
          runs() + (kLeftInChunks ? step * 4 + lane % 4 : (step * 16 + word * 4 + lane % 4) * 2);
      UNROLL for (int part = 0; part < kParts; ++part) {
        uint32* words = left[step][part];
        if constexpr (kLeftInChunks) {
          const auto chunk = load_run<Pack<uint32, 4>>(arguments, windows[part], *run);
          UNROLL for (int i = 0; i < 4; ++i) {
            words[i] = chunk[i];
          }
        } else if (step * kStepDepth + word * 8 < kDepth) {
          words[word] = __byte_perm(load_run<uint16>(arguments, windows[part], run[0]),
                                    load_run<uint16>(arguments, windows[part], run[1]), 0x5410);
        } else {
          words[word] = 0;
        }
      }
    }
  }
}

/// `sums` has a tile's four for each slab of 16 rows.
INLINE void multiply(const Left& left, int strip, float (&sums)[kStripTiles][kParts / 2][4]) {
  UNROLL for (int step = 0; step < kSteps; ++step) {
    UNROLL for (int tile = 0; tile < kStripTiles; ++tile) {
      const int slot = ((strip * kSteps + step) * kStripTiles + tile) * 32 + threadIdx.x % 32;
      Pack<uint32, 4> right;
      if constexpr (kLeftInChunks) {
        right = load_pack<4>(reinterpret_cast<const uint32*>(shared_memory) + slot * 4);
      } else {
        load_matrices(right.words, shared_address(shared_memory) + slot * 16);
      }
      UNROLL for (int word = 0; word < 4; word += 2) {
        UNROLL for (int slab = 0; slab < kParts / 2; ++slab) {
          const uint32* upper = left[step][2 * slab] + word;
          const uint32* lower = left[step][2 * slab + 1] + word;
          multiply_add(sums[tile][slab], {upper[0], lower[0], upper[1], lower[1]}, right[word],
                       right[word + 1]);
        }
      }
    }
  }
}

INLINE void run_strip(const Arguments& arguments, const Left& left, index_t first_row, int strip) {
  constexpr int kOwnGroups = kShare / kWidth;
  constexpr int kGroups = kColumns / kWidth;
  const int first_group = (strip * 4 + threadIdx.x % 4) * kOwnGroups;
  const auto for_each_group = [&](auto action) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      UNROLL for (int own = 0; own < kOwnGroups; ++own) {
        const index_t row = first_row + part * 8 + threadIdx.x % 32 / 4;
        const int group = first_group + own;
        const bool has_row = !kRaggedRows || row < kRows;
        const bool has_group = kGroups % (4 * kOwnGroups) == 0 || group < kGroups;
        action(part, own, has_row ? row : kRows - 1, has_group ? group : 0, has_row && has_group);
      }
    }
  };

  Body bodies[kParts][kOwnGroups];
  for_each_group([&](int part, int own, index_t row, int group, bool /*exists*/) {
    bodies[part][own].prefetch(arguments, row, group);
    bodies[part][own].fetch(arguments, row, group);
  });
  float sums[kStripTiles][kParts / 2][4] = {};
  multiply(left, strip, sums);
  for_each_group([&](int part, int own, index_t row, int group, bool exists) {
    float values[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) {
      const int column = own * kWidth + i;
      values[i] = sums[column / 2][part / 2][part % 2 * 2 + column % 2];
    }
    if (exists) {
      bodies[part][own].finish(arguments, row, group, values);
    }
  });
}

INLINE void run(const Arguments& arguments) {
  if constexpr (kRightIsConstant) {
    copy_weights(arguments);
  }
  NO_UNROLL for (int run = threadIdx.x; run < kSteps * kStepDepth / kRun; run += kThreads) {
    runs()[run] = find_run(arguments, run * kRun);
  }
  await_inputs();
  if constexpr (!kRightIsConstant) {
    copy_weights(arguments);
  }
  await_copies<0>();
  __syncthreads();

  const index_t first = index_t(blockIdx.x) * kThreads + threadIdx.x / 32 * 32;
  NO_UNROLL for (index_t row = first; row < kRows; row += gridDim.x * kThreads) {
    Left left;
    load_left(arguments, row, left);
    NO_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      run_strip(arguments, left, row, strip);
    }
  }
}
