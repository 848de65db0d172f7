// Softmax and the norms, a row at a time.

#include <cmath>

#include "devices/cpu/simd/float_math.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

/// Sums move from float lanes to a double after so many elements.
constexpr std::int64_t kStretch = 128 * kLanes;

/// May miss a NaN.
HWY_INLINE float maximum(const float* in, std::int64_t count) {
  if (count < kLanes) {
    return *std::max_element(in, in + count);
  }
  Floats even = load(in + count - kLanes);
  Floats odd = load(in + std::max<std::int64_t>(count - 2 * kLanes, 0));
  for (std::int64_t i = 0; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = hn::Max(even, load(in + i));
    odd = hn::Max(odd, load(in + i + kLanes));
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, hn::Max(even, odd)));
}

/// The mean of x - center, or of its square.
template <bool kSquared>
HWY_INLINE float moment(const float* in, std::int64_t count, float center) {
  constexpr int kChains = 4;
  double total = 0;
  std::int64_t i = 0;
  while (i + kChains * kLanes <= count) {
    Floats sums[kChains] = {splat(0), splat(0), splat(0), splat(0)};
    const std::int64_t end = std::min(count, i + kStretch);
    for (; i + kChains * kLanes <= end; i += kChains * kLanes) {
      ENVOI_UNROLL
      for (int j = 0; j < kChains; ++j) {
        const Floats x = hn::Sub(load(in + i + j * kLanes), splat(center));
        sums[j] = kSquared ? hn::MulAdd(x, x, sums[j]) : hn::Add(x, sums[j]);
      }
    }
    total += sum_of(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
  }
  for (; i < count; ++i) {
    const float x = in[i] - center;
    total += kSquared ? x * x : x;
  }
  return static_cast<float>(total / static_cast<double>(count));
}

}  // namespace

float exponentiate(float* out, const float* in, std::int64_t count, float scale) {
  const float largest = maximum(in, count);
  const Floats shift = splat(largest == -kInfinity ? 0 : largest);
  const Floats factor = splat(scale * kLog2E);
  const std::int64_t whole = count - count % kLanes;
  double total = 0;
  for (std::int64_t start = 0; start < whole; start += kStretch) {
    Floats sum = splat(0);
    const std::int64_t end = std::min(whole, start + kStretch);
    for (std::int64_t i = start; i < end; i += kLanes) {
      const Floats power = exp2_of_negative(hn::Mul(hn::Sub(load(in + i), shift), factor));
      sum = hn::Add(sum, power);
      store(power, out + i);
    }
    total += sum_of(sum);
  }
  if (whole < count) {
    float rest[kLanes];
    std::fill_n(rest, kLanes, -kInfinity);
    std::copy(in + whole, in + count, rest);
    const Floats power = exp2_of_negative(hn::Mul(hn::Sub(load(rest), shift), factor));
    total += sum_of(power);
    store(power, rest);
    std::copy_n(rest, count - whole, out + whole);
  }
  return static_cast<float>(total);
}

void scale(float* row, std::int64_t count, float factor, const float* addend) {
  if (addend == nullptr) {
    for (std::int64_t i = 0; i < count; ++i) {
      row[i] *= factor;
    }
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      row[i] = row[i] * factor + addend[i];
    }
  }
}

void hide(float* out, const void* visible, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<const std::uint8_t*>(visible)[i] != 0 ? 0 : -kInfinity;
  }
}

void normalize(float* out, const float* in, std::int64_t count, const Normalization& norm) {
  const float* weight = norm.weight;
  const float* bias = norm.bias;
  // Summing the distances from one element keeps the digits of a row that is far from zero.
  const float mean = bias != nullptr ? in[0] + moment<false>(in, count, in[0]) : 0;
  const float factor = 1 / std::sqrt(moment<true>(in, count, mean) + norm.epsilon);
  if (bias == nullptr) {
    for (std::int64_t i = 0; i < count; ++i) {
      out[i] = in[i] * factor * weight[i];
    }
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      out[i] = (in[i] - mean) * factor * weight[i] + bias[i];
    }
  }
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
