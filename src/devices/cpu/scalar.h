#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

/// The IR's arithmetic on single values: integers wrap, and NaN wins.
namespace envoi::cpu {

/// A type in which T's arithmetic cannot overflow into undefined behaviour.
template <class T>
using Wrapping =
    std::conditional_t<std::is_floating_point_v<T>, T,
                       std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>>;

template <class T>
constexpr bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

struct Plus {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  }
};

struct Minus {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(static_cast<Wrapping<T>>(a) - static_cast<Wrapping<T>>(b));
  }
};

struct Times {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  }
};

struct Smaller {
  template <class T>
  T operator()(T a, T b) const {
    const T ordered = b < a ? b : a;
    return is_nan(b) ? b : ordered;
  }
};

struct Larger {
  template <class T>
  T operator()(T a, T b) const {
    const T ordered = b > a ? b : a;
    return is_nan(b) ? b : ordered;
  }
};

struct FromBFloat16 {
  float operator()(std::uint16_t x) const { return std::bit_cast<float>(std::uint32_t{x} << 16U); }
};

struct ToBFloat16 {
  static std::uint32_t in_upper_half(float x) {
    const auto bits = std::bit_cast<std::uint32_t>(x);
    return is_nan(x) ? bits | 0x400000U : bits + 0x7fffU + ((bits >> 16U) & 1U);
  }
  std::uint16_t operator()(float x) const {
    return static_cast<std::uint16_t>(in_upper_half(x) >> 16U);
  }
};

/// Combines a float into a stored bfloat16.
template <class Combine>
struct InBFloat16 {
  std::uint16_t operator()(std::uint16_t a, float b) const {
    return ToBFloat16{}(Combine{}(FromBFloat16{}(a), b));
  }
};

}  // namespace envoi::cpu
