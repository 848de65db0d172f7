// The input and output transforms of Winograd's F(4x4, 3x3).

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

constexpr int kIn = WinogradTile::kInputs;
constexpr int kOut = WinogradTile::kOutputs;
constexpr float kA = WinogradTile::kNear;
constexpr float kB = WinogradTile::kFar;

/// factor * x + y
HWY_INLINE Floats add_scaled(float factor, Floats x, Floats y) {
  return hn::MulAdd(splat(factor), x, y);
}

HWY_INLINE void spread(const Floats (&d)[kIn], Floats (&to)[kIn]) {
  const Floats near_even = add_scaled(-kB * kB, d[2], d[4]);
  const Floats near_odd = add_scaled(-kB * kB, d[1], d[3]);
  const Floats far_even = add_scaled(-kA * kA, d[2], d[4]);
  const Floats far_odd = add_scaled(-kA * kA, d[1], d[3]);
  to[0] = add_scaled(-kA * kA, add_scaled(-kB * kB, d[0], d[2]), near_even);
  to[1] = add_scaled(kA, near_odd, near_even);
  to[2] = hn::NegMulAdd(splat(kA), near_odd, near_even);
  to[3] = add_scaled(kB, far_odd, far_even);
  to[4] = hn::NegMulAdd(splat(kB), far_odd, far_even);
  to[5] = add_scaled(-kA * kA, near_odd, add_scaled(-kB * kB, d[3], d[5]));
}

HWY_INLINE void collect(const Floats (&m)[kIn], Floats (&to)[kOut]) {
  const Floats near_sum = hn::Add(m[1], m[2]);
  const Floats near_difference = hn::Sub(m[1], m[2]);
  const Floats far_sum = hn::Add(m[3], m[4]);
  const Floats far_difference = hn::Sub(m[3], m[4]);
  to[0] = hn::Add(hn::Add(m[0], near_sum), far_sum);
  to[1] = add_scaled(kB, far_difference, hn::Mul(splat(kA), near_difference));
  to[2] = add_scaled(kB * kB, far_sum, hn::Mul(splat(kA * kA), near_sum));
  to[3] = add_scaled(kB * kB * kB, far_difference, add_scaled(kA * kA * kA, near_difference, m[5]));
}

}  // namespace

void winograd_input(const WinogradTile& tile, const float* const* pixels) {
  const WinogradTile at = tile;
  for (std::int64_t channel = 0; channel < at.channels; channel += kLanes) {
    Floats across[kIn][kIn];
    ENVOI_UNROLL
    for (int y = 0; y < kIn; ++y) {
      Floats line[kIn];
      ENVOI_UNROLL
      for (int x = 0; x < kIn; ++x) {
        line[x] = load(pixels[y * kIn + x] + channel);
      }
      spread(line, across[y]);
    }
    float* target = at.points + channel;
    ENVOI_UNROLL
    for (int x = 0; x < kIn; ++x) {
      Floats down[kIn];
      spread({across[0][x], across[1][x], across[2][x], across[3][x], across[4][x], across[5][x]},
             down);
      ENVOI_UNROLL
      for (const Floats& point : down) {
        store(point, target);
        target += at.stride;
      }
    }
  }
}

bool winograd_output(const WinogradTile& tile, std::span<const Destination> lines,
                     std::int64_t first, std::int64_t pixels) {
  const WinogradTile at = tile;
  const Floats low = splat(lines[0].low);
  const Floats high = splat(lines[0].high);
  Floats total = splat(0);
  for (std::int64_t channel = 0; channel < at.channels; channel += kLanes) {
    Floats down[kIn][kOut];
    const float* source = at.points + channel;
    ENVOI_UNROLL
    for (auto& column : down) {
      Floats points[kIn];
      ENVOI_UNROLL
      for (Floats& point : points) {
        point = load(source);
        source += at.stride;
      }
      collect(points, column);
    }
    const Floats bias = lines[0].bias != nullptr ? load(lines[0].bias + channel) : splat(0);
    for (std::size_t y = 0; y < lines.size(); ++y) {
      const Destination out = lines[y];
      Floats line[kOut];
      collect({down[0][y], down[1][y], down[2][y], down[3][y], down[4][y], down[5][y]}, line);
      total = hn::Add(total, hn::Add(hn::Add(line[0], line[1]), hn::Add(line[2], line[3])));
      ENVOI_UNROLL
      for (int x = 0; x < kOut; ++x) {
        if (x < pixels) {
          Floats value = hn::Add(line[x], bias);
          if (out.addend != nullptr) {
            value = hn::Add(value, load(out.addend + (first + x) * out.addend_stride + channel));
          }
          store(at_most(at_least(value, low), high), out.data + (first + x) * out.stride + channel);
        }
      }
    }
  }
  return hn::AllTrue(kFloats, hn::IsFinite(total));
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
