// A linear recurrence, a token at a time. Lanes are columns of the state, so no sum crosses them.

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

/// So many sums hide the latency of a multiply-add.
constexpr int kStripVectors = 4;
constexpr std::int64_t kStripColumns = kStripVectors * kLanes;
static_assert(kRecurrenceColumns % kStripColumns == 0);

struct Strip {
  Floats parts[kStripVectors];

  static HWY_INLINE Strip filled(float value) {
    return {splat(value), splat(value), splat(value), splat(value)};
  }

  static HWY_INLINE Strip read(const float* from, std::int64_t count) {
    float padded[kStripColumns];
    if (count < kStripColumns) {
      std::fill(std::copy_n(from, count, padded), padded + kStripColumns, 0.0F);
      from = padded;
    }
    return {load(from), load(from + kLanes), load(from + 2 * kLanes), load(from + 3 * kLanes)};
  }

  HWY_INLINE void write(float* to, std::int64_t count) const {
    float padded[kStripColumns];
    float* target = count < kStripColumns ? padded : to;
    ENVOI_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      store(parts[part], target + part * kLanes);
    }
    if (count < kStripColumns) {
      std::copy_n(padded, count, to);
    }
  }
};

template <bool kDecayHasColumns>
HWY_INLINE void recur_token(const RecurrenceRun& run, std::int64_t token, std::int64_t first) {
  const std::int64_t count = std::min(run.columns - first, kStripColumns);
  const auto at = [&](const auto& operand) { return operand.data + token * operand.stride; };
  const float* keys = at(run.keys);
  const float* queries = at(run.queries);
  const auto decayed_row = [&](std::int64_t row) HWY_ATTR {
    const float* decay = at(run.decay) + row * run.decay_strides.row;
    Strip strip = kDecayHasColumns ? Strip::read(decay + first, count) : Strip::filled(*decay);
    ENVOI_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      const float* state = run.state + row * kRecurrenceColumns + first + part * kLanes;
      strip.parts[part] = hn::Mul(strip.parts[part], load(state));
    }
    return strip;
  };

  Strip recalled = Strip::filled(0);
  for (std::int64_t row = 0; run.is_delta && row < run.key_size; ++row) {
    const Strip state = decayed_row(row);
    ENVOI_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      recalled.parts[part] = hn::MulAdd(state.parts[part], splat(keys[row]), recalled.parts[part]);
    }
  }
  Strip update = Strip::read(at(run.values) + first, count);
  ENVOI_UNROLL
  for (int part = 0; part < kStripVectors; ++part) {
    const Floats error = hn::Sub(update.parts[part], recalled.parts[part]);
    update.parts[part] = hn::Mul(error, splat(*at(run.beta)));
  }
  Strip result = Strip::filled(0);
  for (std::int64_t row = 0; row < run.key_size; ++row) {
    const Floats key = splat(keys[row]);
    const Floats query = splat(queries[row]);
    Strip state = decayed_row(row);
    ENVOI_UNROLL
    for (int part = 0; part < kStripVectors; ++part) {
      state.parts[part] = hn::MulAdd(update.parts[part], key, state.parts[part]);
      result.parts[part] = hn::MulAdd(state.parts[part], query, result.parts[part]);
    }
    state.write(run.state + row * kRecurrenceColumns + first, kStripColumns);
  }
  result.write(at(run.results) + first, count);
}

template <bool kDecayHasColumns>
HWY_NOINLINE void recur_tokens(const RecurrenceRun run) {
  for (std::int64_t token = 0; token < run.tokens; ++token) {
    for (std::int64_t first = 0; first < run.columns; first += kStripColumns) {
      recur_token<kDecayHasColumns>(run, token, first);
    }
  }
}

}  // namespace

void recur(const RecurrenceRun& run) {
  return run.decay_strides.column == 0 ? recur_tokens<false>(run) : recur_tokens<true>(run);
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
