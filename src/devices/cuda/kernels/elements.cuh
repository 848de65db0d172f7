#pragma once

#include "types.cuh"

/// Two floats as E4M3 codes, from compute capability 8.9 on.
INLINE uint16 encode_e4m3_pair(float low, float high) {
  uint16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

template <int kCount>
INLINE void store_e4m3(uint8* target, const float (&values)[kCount]) {
  uint16 pairs[kCount / 2];
  UNROLL for (int pair = 0; pair < kCount / 2; ++pair) {
    pairs[pair] = encode_e4m3_pair(values[2 * pair], values[2 * pair + 1]);
  }
  store_pack(reinterpret_cast<uint16*>(target), pairs);
}

// The elementwise primitives, under the names that the IR gives them.
namespace op {

/// Integers are computed without a sign, where overflow wraps.
template <class T>
using Wrapping = Choose<kIsFloat<T>, T, Choose<sizeof(T) == 8, uint64, uint32>>;

#define UNARY(name, expression) \
  template <class T>            \
  INLINE T name(T x) {          \
    return expression;          \
  }
#define BINARY(name, expression) \
  template <class T>             \
  INLINE T name(T x, T y) {      \
    return expression;           \
  }
#define PREDICATE(name, expression) \
  template <class T>                \
  INLINE bool name(T x, T y) {      \
    return expression;              \
  }
#define FROM_LIBRARY(name) UNARY(name, ::name(x))

FROM_LIBRARY(sqrt)
FROM_LIBRARY(rsqrt)
FROM_LIBRARY(exp)
FROM_LIBRARY(expm1)
FROM_LIBRARY(log)
FROM_LIBRARY(log1p)
FROM_LIBRARY(log2)
FROM_LIBRARY(log10)
FROM_LIBRARY(sin)
FROM_LIBRARY(cos)
FROM_LIBRARY(tan)
FROM_LIBRARY(asin)
FROM_LIBRARY(acos)
FROM_LIBRARY(atan)
FROM_LIBRARY(sinh)
FROM_LIBRARY(cosh)
FROM_LIBRARY(tanh)
FROM_LIBRARY(asinh)
FROM_LIBRARY(acosh)
FROM_LIBRARY(atanh)
FROM_LIBRARY(erf)
FROM_LIBRARY(floor)
FROM_LIBRARY(ceil)
FROM_LIBRARY(trunc)
FROM_LIBRARY(rint)

UNARY(negate, T(-Wrapping<T>(x)))
UNARY(invert, T(~x))
UNARY(abs, x < 0 ? negate(x) : x)
UNARY(sigmoid, 1 / (1 + ::exp(-x)))
UNARY(silu, x / (1 + ::exp(-x)))
UNARY(gelu, T(0.5) * x * (1 + ::erf(x * T(0.70710678118654752440))))
UNARY(gelu_tanh,
      T(0.5) * x * (1 + ::tanh(T(0.79788456080286535588) * (x + T(0.044715) * x * x * x))))

BINARY(add, T(Wrapping<T>(x) + Wrapping<T>(y)))
BINARY(subtract, T(Wrapping<T>(x) - Wrapping<T>(y)))
BINARY(multiply, T(Wrapping<T>(x) * Wrapping<T>(y)))
BINARY(divide, x / y)
BINARY(fmod, ::fmod(x, y))
BINARY(atan2, ::atan2(x, y))
BINARY(minimum, x < y || x != x ? x : y)
BINARY(maximum, x > y || x != x ? x : y)
BINARY(bit_and, T(x& y))
BINARY(bit_or, T(x | y))
BINARY(bit_xor, T(x ^ y))
BINARY(raw_quotient, T(x / y))
BINARY(raw_shift_left, T(Wrapping<T>(x) << y))
BINARY(raw_shift_right, T(x >> y))

PREDICATE(equal, x == y)
PREDICATE(not_equal, x != y)
PREDICATE(less, x < y)
PREDICATE(less_equal, x <= y)

INLINE bool invert(bool x) {
  return !x;
}

INLINE float abs(float x) {
  return fabsf(x);
}

INLINE double abs(double x) {
  return fabs(x);
}

INLINE float minimum(float x, float y) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}

INLINE float maximum(float x, float y) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}

/// The library's pow(3, 1) is a little less than 3, which a cast to an integer would show.
template <class T>
INLINE T pow(T x, T y) {
  constexpr T kExactIntegers = kSame<T, float> ? 0x1p24 : 0x1p53;
  const T estimate = ::pow(x, y);
  if (!(y >= 1 && y <= 53 && y == ::rint(y) && x == ::rint(x) && abs(estimate) <= kExactIntegers)) {
    return estimate;
  }
  T power = x;
  NO_UNROLL for (int factors = 1; factors < int(y); ++factors) {
    power *= x;
  }
  return power;
}

INLINE uint8 to_e4m3(float x) {
  return encode_e4m3_pair(x, 0);
}

INLINE float from_e4m3(uint8 code) {
  uint32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16(code)));
  return decode<float16>(halves);
}

template <class T>
INLINE T select(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

template <class T>
INLINE T clip(T x, T low, T high) {
  return minimum(maximum(x, low), high);
}

}  // namespace op

/// 2 to the power of x within 2 ULP, with results below the normal range flushed to zero.
INLINE float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

constexpr float kLog2E = 1.4426950408889634f;

/// Activations of a half type, where the library's would take longer than the matmul before them.
/// Their relative error is about 1e-5 at most, far below the rounding of the result.
namespace half_op {

INLINE float sigmoid(float x) {
  float result;
  asm("rcp.approx.f32 %0, %1;" : "=f"(result) : "f"(1 + quick_exp2(x * -kLog2E)));
  return result;
}

INLINE float silu(float x) {
  return x * sigmoid(x);
}

INLINE float gelu_tanh(float x) {
  return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.59576912f));
}

INLINE float gelu(float x) {
  // A minimax fit of log2 of the normal distribution's tail up to 6, which goes on falling after.
  constexpr float kFit[] = {-1.71836064e-6f, 5.94015534e-5f, -9.1432911e-4f, 8.44858919e-3f,
                            -5.38468858e-2f, -0.458571948f,  -1.15120772f,   -1.0f};
  float exponent = kFit[0];
  UNROLL for (int i = 1; i < 8; ++i) {
    exponent = fmaf(exponent, fabsf(x), kFit[i]);
  }
  const float tail = quick_exp2(exponent);
  return x * (x > 0 ? 1 - tail : tail);
}

}  // namespace half_op

/// Replaces *target by combine(*target, value), atomically.
template <class T, class Combine>
INLINE void update(T* target, Value<T> value, Combine combine) {
  using Word = Choose<sizeof(T) == 8, uint64, uint32>;
  const uint64 address = reinterpret_cast<uint64>(target);
  Word* word = reinterpret_cast<Word*>(address - address % sizeof(Word));
  const int shift = address % sizeof(Word) * 8;
  const Word mask = Word(Bits<sizeof(T)>(-1)) << shift;
  Word seen = *word;
  Word expected;
  do {
    expected = seen;
    const Word result = encode<T>(combine(decode<T>(expected >> shift), value));
    const Word updated = (expected & ~mask) | result << shift;
    // Most updates of a maximum change nothing, and need not contend for it.
    seen = updated == expected ? expected : atomicCAS(word, expected, updated);
  } while (seen != expected);
}

/// Until this returns, a kernel may write nothing and read only constants. Every block must get
/// here, so that the end of a kernel implies the end of all those before it.
INLINE void await_previous_kernel() {
#if OVERLAPS_LAUNCHES
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// If this comes after that wait, all earlier kernels have ended when the next one starts. That one
/// can then also read, past the L1 cache, whatever this one does not write.
INLINE void let_next_kernel_start() {
#if OVERLAPS_LAUNCHES
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void await_inputs() {
  await_previous_kernel();
  let_next_kernel_start();
}

INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A prologue or body is generated as a struct that computes kWidth neighbouring columns, a group,
// in three phases, so that a kernel can have many loads in flight:
//
//   prefetch(arguments, row, group)        loads constants
//   fetch(arguments, row, group)           loads the rest
//   finish(arguments, row, group, values)  a prologue fills `values`; a body takes the anchor's
//                                          result from them, and stores

template <class Code, class Arguments, class Values>
INLINE void evaluate(const Arguments& arguments, index_t row, index_t group, Values& values) {
  Code code;
  code.prefetch(arguments, row, group);
  code.fetch(arguments, row, group);
  code.finish(arguments, row, group, values);
}
