// Depthwise convolution with the usual windows. Each input vector is loaded once for all the taps
// of a line that meet it.

#include "devices/cpu/simd/bfloat16.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

/// Their sums and a line of the widest window's weights just fit into the registers.
constexpr int kDepthwisePixels = 7;
constexpr int kDepthwiseVectors = kTileVectors / 2;

template <class Input>
HWY_INLINE Floats load_input(const Input* from) {
  if constexpr (std::is_same_v<Input, float>) {
    return load(from);
  } else {
    return load_narrow(from);
  }
}

template <int kTaps, int kStride, int kVectors>
struct DepthwiseTile {
  static constexpr int kColumns = (kDepthwisePixels - 1) * kStride + kTaps;

  Floats sums[kDepthwisePixels][kVectors];

  HWY_INLINE explicit DepthwiseTile(const float* bias) {
    ENVOI_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Floats first = bias != nullptr ? load(bias + j * kLanes) : hn::Zero(kFloats);
      ENVOI_UNROLL
      for (auto& pixel : sums) {
        pixel[j] = first;
      }
    }
  }

  /// `inside` has a bit for each column that is not padding.
  template <class Input>
  HWY_INLINE void add_line(const Input* input, std::int64_t pitch, std::uint32_t inside,
                           const float* weights, std::int64_t channels) {
    Floats taps[kTaps][kVectors];
    ENVOI_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      ENVOI_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        taps[tap][j] = load(weights + tap * channels + j * kLanes);
      }
    }
    _Pragma("GCC unroll 32") for (int column = 0; column < kColumns; ++column, input += pitch) {
      if (HWY_LIKELY((inside >> column & 1U) != 0)) {
        add_column(column, input, taps);
      }
    }
  }

  template <class Input>
  HWY_INLINE void add_column(int column, const Input* input,
                             const Floats (&taps)[kTaps][kVectors]) {
    ENVOI_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Floats value = load_input(input + j * kLanes);
      ENVOI_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int start = column - tap;
        if (start >= 0 && start % kStride == 0 && start / kStride < kDepthwisePixels) {
          add_product(sums[start / kStride][j], value, taps[tap][j]);
        }
      }
    }
  }

  HWY_INLINE void finish(const Destination out, std::int64_t pixel, std::int64_t pixels,
                         std::int64_t channel) {
    ENVOI_UNROLL
    for (int i = 0; i < kDepthwisePixels; ++i) {
      if (HWY_UNLIKELY(i == pixels)) {
        return;
      }
      ENVOI_UNROLL
      for (Floats& sum : sums[i]) {
        if (kHasBFloat16 && HWY_UNLIKELY(out.rounds)) {
          sum = rounded_to_bfloat16(sum);
        }
        sum = at_most(at_least(sum, splat(out.low)), splat(out.high));
      }
      const std::int64_t place = (pixel + i) * out.stride + channel;
      if (kHasBFloat16 && out.narrow_data != nullptr) {
        store_all_narrow<kVectors>(sums[i], out.narrow_data + place);
        continue;
      }
      ENVOI_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        store(sums[i][j], out.data + place + j * kLanes);
      }
    }
  }
};

/// The pixels of one tile, and the channels from `channel` to `end` in whole steps.
template <int kTaps, int kStride, int kVectors, class Input>
HWY_NOINLINE void convolve_channels(const DepthwiseLine& line, std::int64_t pixel,
                                    std::int64_t channel, std::int64_t end) {
  using Tile = DepthwiseTile<kTaps, kStride, kVectors>;
  const std::int64_t pixels = std::min<std::int64_t>(kDepthwisePixels, line.pixels - pixel);
  const std::int64_t first = line.first + pixel * kStride;
  const auto columns_before = [](std::int64_t column) {
    return (1U << std::clamp<std::int64_t>(column, 0, Tile::kColumns)) - 1;
  };
  // A band of a pipeline holds only what its own pixels read.
  const std::int64_t needed = std::min(line.size - first, (pixels - 1) * kStride + kTaps);
  const std::uint32_t inside = columns_before(needed) & ~columns_before(-first);
  const Input* input = static_cast<const Input*>(line.input) + first * line.pitch;
  for (; channel < end; channel += kVectors * kLanes) {
    Tile tile(line.out.bias != nullptr ? line.out.bias + channel : nullptr);
    for (const Tap& start : line.starts) {
      tile.add_line(input + start.input + channel, line.pitch, inside,
                    line.weights + start.weight + channel, line.channels);
    }
    tile.finish(line.out, pixel, pixels, channel);
  }
}

template <int kTaps, int kStride, class Input>
void convolve_line(const DepthwiseLine& line) {
  const std::int64_t whole = line.channels - line.channels % (kDepthwiseVectors * kLanes);
  for (std::int64_t pixel = 0; pixel < line.pixels; pixel += kDepthwisePixels) {
    convolve_channels<kTaps, kStride, kDepthwiseVectors, Input>(line, pixel, 0, whole);
    for (std::int64_t channel = whole; channel < line.channels; channel += kLanes) {
      // The last vector overlaps the one before it.
      const std::int64_t start = std::min(channel, line.channels - kLanes);
      convolve_channels<kTaps, kStride, 1, Input>(line, pixel, start, start + kLanes);
    }
  }
}

template <class Input>
void convolve_line_of(const DepthwiseLine& line) {
  constexpr decltype(&convolve_line<3, 1, Input>) kByShape[3][2] = {
      {convolve_line<3, 1, Input>, convolve_line<3, 2, Input>},
      {convolve_line<5, 1, Input>, convolve_line<5, 2, Input>},
      {convolve_line<7, 1, Input>, convolve_line<7, 2, Input>}};
  kByShape[line.taps / 2 - 1][line.stride - 1](line);
}

}  // namespace

void convolve_depthwise(const DepthwiseLine& line) {
  if constexpr (kHasBFloat16) {
    if (line.input_type == DType::BFloat16) {
      return convolve_line_of<Half>(line);
    }
  }
  convolve_line_of<float>(line);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
