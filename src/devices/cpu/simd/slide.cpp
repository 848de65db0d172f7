// Depthwise convolution and pooling.

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

template <WindowKind kKind, class V>
HWY_INLINE V accumulate(V total, V value, V weight) {
  if constexpr (kKind == WindowKind::Weighted) {
    return hn::MulAdd(value, weight, total);
  } else if constexpr (kKind == WindowKind::Sum) {
    return hn::Add(total, value);
  } else {
    return hn::IfThenElse(hn::IsNaN(value), value, at_least(total, value));
  }
}

template <WindowKind kKind, int kPixels, int kVectors, class Tag>
HWY_INLINE void slide_tile(Tag tag, const WindowRun& run, std::int64_t pixel,
                           std::int64_t channel) {
  using V = hn::Vec<Tag>;
  constexpr std::int64_t kWidth = hn::MaxLanes(Tag());
  const Destination& out = run.out;
  V totals[kPixels][kVectors];
  ENVOI_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    V first = hn::Set(tag, kKind == WindowKind::Maximum ? -kInfinity : 0);
    if (kKind == WindowKind::Weighted && out.bias != nullptr) {
      first = hn::LoadU(tag, out.bias + channel + j * kWidth);
    }
    ENVOI_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      totals[i][j] = first;
    }
  }

  const float* input = run.input + pixel * run.pixel_stride + channel;
  for (const Tap& tap : run.taps) {
    ENVOI_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      V weight = hn::Zero(tag);
      if constexpr (kKind == WindowKind::Weighted) {
        weight = hn::LoadU(tag, run.weights + tap.weight + channel + j * kWidth);
      }
      ENVOI_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        const V value = hn::LoadU(tag, input + tap.input + i * run.pixel_stride + j * kWidth);
        totals[i][j] = accumulate<kKind>(totals[i][j], value, weight);
      }
    }
  }

  const V low = hn::Set(tag, out.low);
  const V high = hn::Set(tag, out.high);
  const std::int64_t stride = out.stride;
  float* target = out.data + pixel * stride + channel;
  ENVOI_UNROLL
  for (int i = 0; i < kPixels; ++i) {
    ENVOI_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      hn::StoreU(at_most(at_least(totals[i][j], low), high), tag, target + i * stride + j * kWidth);
    }
  }
}

template <WindowKind kKind, int kPixels, int kVectors>
HWY_NOINLINE void slide_pixels(const WindowRun& run, std::int64_t pixel) {
  std::int64_t channel = 0;
  for (; channel + kVectors * kLanes <= run.channels; channel += kVectors * kLanes) {
    slide_tile<kKind, kPixels, kVectors>(kFloats, run, pixel, channel);
  }
  for (; channel < run.channels; channel += kLanes) {
    // The last vector overlaps the one before it.
    slide_tile<kKind, kPixels, 1>(kFloats, run, pixel, std::min(channel, run.channels - kLanes));
  }
}

template <WindowKind kKind>
void slide_as(const WindowRun& run) {
  std::int64_t pixel = 0;
  if (run.channels < kLanes) {
    for (; pixel < run.pixels; ++pixel) {
      for (std::int64_t channel = 0; channel < run.channels; ++channel) {
        slide_tile<kKind, 1, 1>(hn::CappedTag<float, 1>(), run, pixel, channel);
      }
    }
  }
  for (; pixel + 6 <= run.pixels; pixel += 6) {
    slide_pixels<kKind, 6, 2>(run, pixel);
  }
  for (; pixel + 2 <= run.pixels; pixel += 2) {
    slide_pixels<kKind, 2, 4>(run, pixel);
  }
  if (pixel < run.pixels) {
    slide_pixels<kKind, 1, 4>(run, pixel);
  }
}

}  // namespace

void slide(const WindowRun& run) {
  switch (run.kind) {
    case WindowKind::Weighted:
      return slide_as<WindowKind::Weighted>(run);
    case WindowKind::Sum:
      return slide_as<WindowKind::Sum>(run);
    case WindowKind::Maximum:
      return slide_as<WindowKind::Maximum>(run);
  }
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
