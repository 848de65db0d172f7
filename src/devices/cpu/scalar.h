#pragma once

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

}  // namespace envoi::cpu
