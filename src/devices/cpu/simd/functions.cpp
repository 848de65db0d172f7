// The transcendental functions. float32 has vector code, and float64 goes to the C library.

#include <cmath>
#include <numbers>
#include <type_traits>

#include "devices/cpu/simd/float_math.h"
#include "devices/cpu/simd/wide_math.h"

HWY_BEFORE_NAMESPACE();
namespace envoi::cpu::ENVOI_ISA {
namespace {

using Op = ir::ElementOp;
using Unary = double (*)(double);
using Binary = double (*)(double, double);

template <class T>
HWY_INLINE T element(const Operand& operand, std::int64_t position) {
  return *block<T>(operand, position);
}

template <class T>
HWY_INLINE T call(Unary function, const Operand* in, std::int64_t i) {
  return static_cast<T>(function(element<T>(in[0], i)));
}

template <class T>
HWY_INLINE T call(Binary function, const Operand* in, std::int64_t i) {
  return static_cast<T>(function(element<T>(in[0], i), element<T>(in[1], i)));
}

template <class T, auto kFunction>
void scalar_loop(void* out, const Operand* operands, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    static_cast<T*>(out)[i] = call<T>(kFunction, operands, i);
  }
}

template <WideBundle (*kFunction)(WideBundle), LongBundle (*kLongFunction)(LongBundle)>
void float_loop(void* out, const Operand* operands, std::int64_t count) {
  const Operand in = operands[0];
  std::int64_t i = 0;
  if (!std::is_same_v<LongBundle, WideBundle> && in.mask != 0) {
    for (; i + LongBundle::kSize <= count; i += LongBundle::kSize) {
      kLongFunction(LongBundle::load(block<float>(in, i))).store(static_cast<float*>(out) + i);
    }
  }
  for (; i < count; i += WideBundle::kSize) {
    kFunction(WideBundle::load(block<float>(in, i))).store(static_cast<float*>(out) + i);
  }
}

constexpr hn::Rebind<float, wide::Tag> kNarrow;

HWY_INLINE wide::Doubles load_wide(const Operand& operand, std::int64_t position) {
  return hn::PromoteTo(wide::kDoubles, hn::LoadU(kNarrow, block<float>(operand, position)));
}

HWY_INLINE void store_narrow(wide::Doubles value, float* to) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  // Highway's emulation saturates where it should overflow.
  double lanes[hn::MaxLanes(wide::kDoubles)];
  hn::StoreU(value, wide::kDoubles, lanes);
  std::copy(std::begin(lanes), std::end(lanes), to);
#else
  hn::StoreU(hn::DemoteTo(kNarrow, value), kNarrow, to);
#endif
}

/// With kRetry, the C library has the last word wherever the vector code gives NaN.
template <auto kFunction, auto kExact, bool kRetry>
void wide_loop(void* out, const Operand* operands, std::int64_t count) {
  constexpr bool kBinary = std::is_same_v<decltype(kExact), Binary>;
  const Operand first = operands[0];
  const Operand last = operands[kBinary ? 1 : 0];
  auto* results = static_cast<float*>(out);
  auto doubtful = hn::FirstN(wide::kDoubles, 0);
  for (std::int64_t i = 0; i < count; i += hn::MaxLanes(wide::kDoubles)) {
    wide::Doubles result = load_wide(first, i);
    if constexpr (kBinary) {
      result = kFunction(result, load_wide(last, i));
    } else {
      result = kFunction(result);
    }
    doubtful = hn::Or(doubtful, hn::IsNaN(result));
    store_narrow(result, results + i);
  }
  if (kRetry && !hn::AllFalse(wide::kDoubles, doubtful)) {
    for (std::int64_t i = 0; i < count; ++i) {
      if (std::isnan(results[i])) {
        results[i] = call<float>(kExact, operands, i);
      }
    }
  }
}

template <WideBundle (*kFunction)(WideBundle), LongBundle (*kLongFunction)(LongBundle),
          Unary kExact>
Map in_float(DType dtype) {
  return dtype == DType::Float32 ? float_loop<kFunction, kLongFunction>
                                 : scalar_loop<double, kExact>;
}

template <auto kFunction, Unary kExact, bool kRetry = false>
Map in_double(DType dtype) {
  return dtype == DType::Float32 ? wide_loop<kFunction, kExact, kRetry>
                                 : scalar_loop<double, kExact>;
}

template <auto kFunction, Binary kExact>
Map binary_in_double(DType dtype) {
  return dtype == DType::Float32 ? wide_loop<kFunction, kExact, true> : scalar_loop<double, kExact>;
}

/// For the functions whose double versions the C library has only to about 2 ULP.
template <long double (*kFunction)(long double)>
double extended(double x) {
  return static_cast<double>(kFunction(x));
}

double exact_sigmoid(double x) {
  const double small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

double exact_silu(double x) {
  return x * exact_sigmoid(x);
}

double exact_gelu(double x) {
  return 0.5 * x * std::erfc(-x / std::numbers::sqrt2);
}

double exact_gelu_tanh(double x) {
  return x * exact_sigmoid(std::sqrt(8 / std::numbers::pi) * x * (1 + 0.044715 * x * x));
}

/// The logarithm of a base that is one number, as in exp2, is taken once.
void float_power(void* out, const Operand* operands, std::int64_t count) {
  const wide::Doubles base = load_wide(operands[0], 0);
  if (operands[0].mask != 0 || !wide::are_ordinary(base) || element<float>(operands[0], 0) == 1) {
    return wide_loop<wide::pow, static_cast<Binary>(std::pow), true>(out, operands, count);
  }
  const wide::Doubles logarithm = wide::ordinary_log(base);
  const Operand exponents = operands[1];
  for (std::int64_t i = 0; i < count; i += hn::MaxLanes(wide::kDoubles)) {
    store_narrow(wide::exp(hn::Mul(load_wide(exponents, i), logarithm)),
                 static_cast<float*>(out) + i);
  }
}

}  // namespace

Map find_function(Op op, DType dtype) {
  switch (op) {
    case Op::Exp:
      return in_float<exp, exp, std::exp>(dtype);
    case Op::Erf:
      return in_float<erf, erf, std::erf>(dtype);
    case Op::Sigmoid:
      return in_double<wide::sigmoid, exact_sigmoid>(dtype);
    case Op::Silu:
      return in_float<silu, silu, exact_silu>(dtype);
    case Op::Gelu:
      return in_float<gelu, gelu, exact_gelu>(dtype);
    case Op::GeluTanh:
      return in_float<gelu_tanh, gelu_tanh, exact_gelu_tanh>(dtype);
    case Op::Expm1:
      return in_double<wide::expm1, std::expm1>(dtype);
    case Op::Log:
      return in_double<wide::log, std::log>(dtype);
    case Op::Log1p:
      return in_double<wide::log1p, std::log1p>(dtype);
    case Op::Log2:
      return in_double<wide::log2, std::log2>(dtype);
    case Op::Log10:
      return in_double<wide::log10, std::log10>(dtype);
    case Op::Sin:
      return in_double<wide::sin, std::sin, true>(dtype);
    case Op::Cos:
      return in_double<wide::cos, std::cos, true>(dtype);
    case Op::Tan:
      return in_double<wide::tan, std::tan, true>(dtype);
    case Op::Asin:
      return in_double<wide::asin, std::asin>(dtype);
    case Op::Acos:
      return in_double<wide::acos, std::acos>(dtype);
    case Op::Atan:
      return in_double<wide::atan, std::atan>(dtype);
    case Op::Sinh:
      return in_double<wide::sinh, extended<std::sinh>>(dtype);
    case Op::Cosh:
      return in_double<wide::cosh, std::cosh>(dtype);
    case Op::Tanh:
      return in_double<wide::tanh, extended<std::tanh>>(dtype);
    case Op::Asinh:
      return in_double<wide::asinh, extended<std::asinh>>(dtype);
    case Op::Acosh:
      return in_double<wide::acosh, extended<std::acosh>>(dtype);
    case Op::Atanh:
      return in_double<wide::atanh, extended<std::atanh>>(dtype);
    case Op::Pow:
      return dtype == DType::Float32 ? float_power
                                     : scalar_loop<double, static_cast<Binary>(std::pow)>;
    case Op::Atan2:
      return binary_in_double<wide::atan2, std::atan2>(dtype);
    case Op::Fmod:
      return binary_in_double<wide::fmod, std::fmod>(dtype);
    default:
      return nullptr;
  }
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
