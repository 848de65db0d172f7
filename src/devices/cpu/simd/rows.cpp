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
  if (i + kLanes <= count) {
    Floats sum = splat(0);
    for (; i + kLanes <= count; i += kLanes) {
      const Floats x = hn::Sub(load(in + i), splat(center));
      sum = kSquared ? hn::MulAdd(x, x, sum) : hn::Add(x, sum);
    }
    total += sum_of(sum);
  }
  for (; i < count; ++i) {
    const float x = in[i] - center;
    total += kSquared ? x * x : x;
  }
  return static_cast<float>(total / static_cast<double>(count));
}

template <int kCount>
HWY_INLINE void raise(float* out, const float* in, float shift, Floats& sum) {
  const Bundle<kCount> powers = exp2_of_negative((Bundle<kCount>::load(in) - shift) * kLog2E);
  powers.store(out);
  ENVOI_UNROLL
  for (const Floats& part : powers.parts) {
    sum = hn::Add(sum, part);
  }
}

/// Writes exp(x - shift) for whole vectors, and gives the sum.
HWY_INLINE float exponentiate(float* out, const float* in, std::int64_t count, float shift) {
  double total = 0;
  for (std::int64_t i = 0; i < count;) {
    Floats sum = splat(0);
    const std::int64_t end = std::min(count, i + kStretch);
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      raise<4>(out + i, in + i, shift, sum);
    }
    if (end - i == 3 * kLanes) {
      raise<3>(out + i, in + i, shift, sum);
    } else if (end - i == 2 * kLanes) {
      raise<2>(out + i, in + i, shift, sum);
    } else if (end - i == kLanes) {
      raise<1>(out + i, in + i, shift, sum);
    }
    i = end;
    total += sum_of(sum);
  }
  return static_cast<float>(total);
}

HWY_INLINE void scale(float* row, std::int64_t count, float factor) {
  for (std::int64_t i = 0; i < count; ++i) {
    row[i] *= factor;
  }
}

/// Scales and masks a row, hides what lies beyond `visible`, and gives the maximum.
template <bool kMasked>
HWY_INLINE float prepare_row(float* row, const float* mask, float factor, std::int64_t visible,
                             std::int64_t padded) {
  Floats largest = splat(-kInfinity);
  const auto score = [&](std::int64_t i) HWY_ATTR {
    return hn::MulAdd(load(row + i), splat(factor), kMasked ? load(mask + i) : splat(0));
  };
  std::int64_t i = 0;
  for (; i + kLanes <= visible; i += kLanes) {
    const Floats value = score(i);
    largest = hn::Max(largest, value);
    store(value, row + i);
  }
  for (; i < padded; i += kLanes) {
    const auto shown = hn::FirstN(kFloats, std::max<std::int64_t>(visible - i, 0));
    const Floats value = hn::IfThenElse(shown, score(i), splat(-kInfinity));
    largest = hn::Max(largest, value);
    store(value, row + i);
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, largest));
}

}  // namespace

void softmax(float* out, const float* in, std::int64_t count) {
  const float largest = maximum(in, count);
  const std::int64_t whole = count - count % kLanes;
  float sum = exponentiate(out, in, whole, largest);
  if (whole < count) {
    float rest[kLanes];
    std::fill_n(rest, kLanes, -kInfinity);
    std::copy(in + whole, in + count, rest);
    sum += exponentiate(rest, rest, kLanes, largest);
    std::copy_n(rest, count - whole, out + whole);
  }
  scale(out, count, 1 / sum);
}

void online_softmax(const Scores& scores, float* peaks, float* sums) {
  // In two passes over the rows, so that no row waits for its own maximum.
  const Scores s = scores;
  const std::int64_t padded = round_up(s.columns, kLanes);
  for (std::int64_t row = 0; row < s.rows; ++row) {
    float* values = s.data + row * s.stride;
    const std::int64_t visible = std::min(s.columns, s.visible + row);
    peaks[row] = s.mask != nullptr ? prepare_row<true>(values, s.mask + row * s.mask_stride,
                                                       s.scale, visible, padded)
                                   : prepare_row<false>(values, nullptr, s.scale, visible, padded);
  }
  for (std::int64_t row = 0; row < s.rows; ++row) {
    float* values = s.data + row * s.stride;
    sums[row] = exponentiate(values, values, padded, peaks[row] == -kInfinity ? 0 : peaks[row]);
  }
}

void scale_rows(const Destination& out, const float* factors, std::int64_t rows,
                std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    scale(out.data + row * out.stride, columns, factors[row]);
  }
}

void add_scaled(float* sums, const float* terms, float factor, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    sums[i] += terms[i] * factor;
  }
}

void mask_to_bias(float* out, const void* visible, std::int64_t count) {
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
