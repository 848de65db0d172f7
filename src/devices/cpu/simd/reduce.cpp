#include <array>
#include <limits>
#include <numeric>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"
#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

template <class State, class Combine>
constexpr State identity() {
  using Limits = std::numeric_limits<State>;
  if constexpr (std::is_same_v<Combine, Smaller>) {
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  } else if constexpr (std::is_same_v<Combine, Larger>) {
    return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  } else {
    return std::is_same_v<Combine, Times> ? 1 : 0;
  }
}

// GCC keeps neither of these loops in registers by itself. `count` is a multiple of kBlock.

/// A sum or product, in double.
template <class Combine>
HWY_INLINE double fold_in_double(const float* values, std::int64_t count) {
  constexpr hn::ScalableTag<double> kWide;
  constexpr hn::Rebind<float, decltype(kWide)> kNarrow;
  constexpr std::int64_t kWidth = hn::MaxLanes(kWide);
  constexpr std::int64_t kChains = std::min<std::int64_t>(kBlock / kWidth, 8);
  const auto combine = [](auto a, auto b) HWY_ATTR {
    return std::is_same_v<Combine, Plus> ? hn::Add(a, b) : hn::Mul(a, b);
  };
  hn::Vec<decltype(kWide)> totals[kChains];
  ENVOI_UNROLL
  for (auto& total : totals) {
    total = hn::Set(kWide, identity<double, Combine>());
  }
  for (std::int64_t i = 0; i < count; i += kChains * kWidth) {
    ENVOI_UNROLL
    for (std::int64_t j = 0; j < kChains; ++j) {
      const auto value = hn::PromoteTo(kWide, hn::LoadU(kNarrow, values + i + j * kWidth));
      totals[j] = combine(totals[j], value);
    }
  }
  ENVOI_UNROLL
  for (std::int64_t j = 1; j < kChains; ++j) {
    totals[0] = combine(totals[0], totals[j]);
  }
  std::array<double, kWidth> lanes{};
  hn::StoreU(totals[0], kWide, lanes.data());
  return std::accumulate(lanes.begin() + 1, lanes.end(), lanes[0], Combine{});
}

/// A minimum or maximum. NaN is looked for apart, since processors differ on it.
template <class Combine>
HWY_INLINE float fold_extreme(const float* values, std::int64_t count) {
  constexpr bool kLargest = std::is_same_v<Combine, Larger>;
  constexpr std::int64_t kChains = std::min<std::int64_t>(kBlock / kLanes, 4);
  const auto combine = [](Floats a, Floats b)
                           HWY_ATTR { return kLargest ? hn::Max(a, b) : hn::Min(a, b); };
  Floats extremes[kChains];
  ENVOI_UNROLL
  for (Floats& extreme : extremes) {
    extreme = load(values);
  }
  auto has_nan = hn::FirstN(kFloats, 0);
  for (std::int64_t i = 0; i < count; i += kChains * kLanes) {
    ENVOI_UNROLL
    for (std::int64_t j = 0; j < kChains; ++j) {
      const Floats value = load(values + i + j * kLanes);
      extremes[j] = combine(extremes[j], value);
      has_nan = hn::Or(has_nan, hn::IsNaN(value));
    }
  }
  if (!hn::AllFalse(kFloats, has_nan)) {
    return *std::find_if(values, values + count, is_nan<float>);
  }
  ENVOI_UNROLL
  for (std::int64_t j = 1; j < kChains; ++j) {
    extremes[0] = combine(extremes[0], extremes[j]);
  }
  return hn::GetLane(kLargest ? hn::MaxOfLanes(kFloats, extremes[0])
                              : hn::MinOfLanes(kFloats, extremes[0]));
}

/// Combines values of type T in a State, which may be wider.
template <class T, class State, class Combine>
struct Fold {
  static constexpr State kIdentity = identity<State, Combine>();

  template <class In>
  static HWY_INLINE void update(State* HWY_RESTRICT states, const In* HWY_RESTRICT values,
                                std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) {
      states[i] = Combine{}(states[i], static_cast<State>(values[i]));
    }
  }

  static HWY_INLINE State fold_blocks(const T* values, std::int64_t count) {
    if constexpr (std::is_same_v<T, float> && std::is_same_v<State, double>) {
      return fold_in_double<Combine>(values, count);
    } else if constexpr (std::is_same_v<T, float>) {
      return fold_extreme<Combine>(values, count);
    }
    std::array<State, kBlock> lanes;
    lanes.fill(kIdentity);
    for (std::int64_t i = 0; i < count; i += kBlock) {
      update(lanes.data(), values + i, kBlock);
    }
    ENVOI_UNROLL
    for (std::int64_t half = kBlock / 2; half > 0; half /= 2) {
      update(lanes.data(), lanes.data() + half, half);
    }
    return lanes[0];
  }

  static void update_each_row(void* states, const void* values, std::int64_t rows,
                              std::int64_t columns, std::int64_t /*first*/) {
    const std::int64_t whole = columns - columns % kBlock;
    for (std::int64_t row = 0; row < rows; ++row) {
      const T* in = static_cast<const T*>(values) + row * columns;
      State total = whole > 0 ? fold_blocks(in, whole) : kIdentity;
      for (std::int64_t i = whole; i < columns; ++i) {
        total = Combine{}(total, static_cast<State>(in[i]));
      }
      State& state = static_cast<State*>(states)[row];
      state = Combine{}(state, total);
    }
  }

  static void update_each_column(void* states, const void* values, std::int64_t rows,
                                 std::int64_t columns, std::int64_t /*first*/) {
    for (std::int64_t row = 0; row < rows; ++row) {
      update(static_cast<State*>(states), static_cast<const T*>(values) + row * columns, columns);
    }
  }

  static void start(void* states, std::int64_t count) {
    std::fill_n(static_cast<State*>(states), count, kIdentity);
  }

  static void merge(void* states, const void* later, std::int64_t count) {
    update(static_cast<State*>(states), static_cast<const State*>(later), count);
  }

  static void finish(void* out, const void* states, std::int64_t count) {
    std::copy_n(static_cast<const State*>(states), count, static_cast<T*>(out));
  }

  static Reducer reducer() {
    return {sizeof(State), start, update_each_row, update_each_column, merge, finish};
  }
};

/// Finds the first position of the extreme that Combine gives.
template <class T, class Combine>
struct Search {
  struct State {
    T best;
    std::int64_t position;
  };

  static HWY_INLINE void offer(State& state, T value, std::int64_t position) {
    const bool no_better =
        std::is_same_v<Combine, Larger> ? value <= state.best : value >= state.best;
    if (!no_better && !is_nan(state.best)) {
      state = {value, position};
    }
  }

  static void update_each_row(void* states, const void* values, std::int64_t rows,
                              std::int64_t columns, std::int64_t first) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const T* in = static_cast<const T*>(values) + row * columns;
      State& state = static_cast<State*>(states)[row];
      // Most stretches of a long row hold nothing better, which vectors can tell.
      T extreme = identity<T, Combine>();
      Fold<T, T, Combine>::update_each_row(&extreme, in, 1, columns, 0);
      offer(state, extreme, -1);
      if (state.position < 0) {
        std::int64_t i = 0;
        while (i + 1 < columns && in[i] != extreme && !is_nan(in[i])) {
          ++i;
        }
        state.position = first + i;
      }
    }
  }

  static void update_each_column(void* states, const void* values, std::int64_t rows,
                                 std::int64_t columns, std::int64_t first) {
    const T* in = static_cast<const T*>(values);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t i = 0; i < columns; ++i) {
        offer(static_cast<State*>(states)[i], in[row * columns + i], first + row);
      }
    }
  }

  /// If nothing beats the identity, every value equals it, and position 0 is right.
  static void start(void* states, std::int64_t count) {
    std::fill_n(static_cast<State*>(states), count, State{identity<T, Combine>(), 0});
  }

  static void merge(void* states, const void* later, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) {
      const State& other = static_cast<const State*>(later)[i];
      offer(static_cast<State*>(states)[i], other.best, other.position);
    }
  }

  static void finish(void* out, const void* states, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) {
      static_cast<std::int64_t*>(out)[i] = static_cast<const State*>(states)[i].position;
    }
  }

  static Reducer reducer() {
    return {sizeof(State), start, update_each_row, update_each_column, merge, finish};
  }
};

template <class T>
Reducer find_typed(ir::Reduction kind) {
  using Signless = Wrapping<T>;
  // In double, a float32 sum of any length is as good as exact.
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, Signless>;
  switch (kind) {
    case ir::Reduction::Sum:
      return Fold<Signless, Total, Plus>::reducer();
    case ir::Reduction::Product:
      return Fold<Signless, Total, Times>::reducer();
    case ir::Reduction::Minimum:
      return Fold<T, T, Smaller>::reducer();
    case ir::Reduction::Maximum:
      return Fold<T, T, Larger>::reducer();
    case ir::Reduction::ArgMinimum:
      return Search<T, Smaller>::reducer();
    default:
      return Search<T, Larger>::reducer();
  }
}

}  // namespace

Reducer find_reducer(ir::Reduction kind, DType dtype) {
  return visit_wide(dtype, [kind](auto zero) { return find_typed<decltype(zero)>(kind); });
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
