// The elementwise operators that are exact, or rounded once.

#include <cmath>
#include <functional>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"
#include "devices/cpu/simd/loops.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

using Op = ir::ElementOp;

/// Operators for which a signed type can use the loop of the unsigned one.
template <class T>
Map find_signless(Op op) {
  switch (op) {
    case Op::Negate:
      return loop<T>([](T x) { return static_cast<T>(-x); });
    case Op::Add:
      return loop<T, T>(Plus{});
    case Op::Subtract:
      return loop<T, T>(Minus{});
    case Op::Multiply:
      return loop<T, T>(Times{});
    case Op::Equal:
      return loop<T, T>(std::equal_to<T>{});
    case Op::NotEqual:
      return loop<T, T>(std::not_equal_to<T>{});
    case Op::Select:
      return loop<std::uint8_t, T, T>([](std::uint8_t is, T a, T b) { return is != 0 ? a : b; });
    default:
      return nullptr;
  }
}

template <class T>
Map find_ordering(Op op) {
  switch (op) {
    case Op::Minimum:
      return loop<T, T>(Smaller{});
    case Op::Maximum:
      return loop<T, T>(Larger{});
    case Op::Less:
      return loop<T, T>(std::less<T>{});
    case Op::LessEqual:
      return loop<T, T>(std::less_equal<T>{});
    case Op::Clip:
      return loop<T, T, T>([](T x, T low, T high) { return Smaller{}(Larger{}(x, low), high); });
    default:
      return nullptr;
  }
}

template <class T>
Map find_bitwise(Op op) {
  switch (op) {
    case Op::Invert:
      return loop<T>(std::bit_not<T>{});
    case Op::BitAnd:
      return loop<T, T>(std::bit_and<T>{});
    case Op::BitOr:
      return loop<T, T>(std::bit_or<T>{});
    case Op::BitXor:
      return loop<T, T>(std::bit_xor<T>{});
    case Op::RawShiftLeft:
      return loop<T, T>([](T x, T by) { return static_cast<T>(x << (by % (8 * sizeof(T)))); });
    default:
      return find_signless<T>(op);
  }
}

/// The lanes past the end hold anything, so even a raw division must not trap.
template <class T>
T quotient(T a, T b) {
  if (std::is_signed_v<T> && b == static_cast<T>(-1)) {
    return Minus{}(T{}, a);
  }
  return b == 0 ? T{} : static_cast<T>(a / b);
}

template <class T>
Map find_integer(Op op) {
  using Unsigned = std::make_unsigned_t<T>;
  switch (op) {
    case Op::Abs:
      return loop<T>([](T x) { return x > 0 || std::is_unsigned_v<T> ? x : Minus{}(T{}, x); });
    case Op::RawQuotient:
      return loop<T, T>([](T a, T b) { return quotient(a, b); });
    case Op::RawShiftRight:
      return loop<T, Unsigned>(
          [](T x, Unsigned by) { return static_cast<T>(x >> (by % (8 * sizeof(T)))); });
    default:
      return find_bitwise<Unsigned>(op);
  }
}

template <class T>
Map find_float(Op op) {
  switch (op) {
    case Op::Abs:
      return loop<T>([](T x) { return std::abs(x); });
    case Op::Divide:
      return loop<T, T>(std::divides<T>{});
    case Op::Sqrt:
      return loop<T>([](T x) { return std::sqrt(x); });
    case Op::Rsqrt:
      return loop<T>([](T x) { return 1 / std::sqrt(x); });
    case Op::Floor:
      return loop<T>([](T x) { return std::floor(x); });
    case Op::Ceil:
      return loop<T>([](T x) { return std::ceil(x); });
    case Op::Trunc:
      return loop<T>([](T x) { return std::trunc(x); });
    case Op::Rint:
      return loop<T>([](T x) { return std::nearbyint(x); });
    default:
      return find_signless<T>(op);
  }
}

template <class T>
Map find_typed(Op op) {
  if (const Map ordering = find_ordering<T>(op)) {
    return ordering;
  }
  if constexpr (std::is_floating_point_v<T>) {
    return find_float<T>(op);
  } else {
    return find_integer<T>(op);
  }
}

}  // namespace

Map find_arithmetic(Op op, DType dtype) {
  if (dtype == DType::Bool && op == Op::Invert) {
    return loop<std::uint8_t>([](std::uint8_t x) { return x == 0; });
  }
  return visit_dtype(dtype, [op](auto zero) { return find_typed<decltype(zero)>(op); });
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
