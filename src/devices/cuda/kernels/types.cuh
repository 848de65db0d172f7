#pragma once

// The dtypes, in memory and in registers. No toolkit header is used: a machine that has only NVRTC
// lacks them, and they would multiply the time to compile.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct float16 {
  uint16 bits;
};
struct bfloat16 {
  uint16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsHalf = kSame<T, float16> || kSame<T, bfloat16>;
template <class T>
constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename Choice<kFirst, A, B>::Type;

template <int kBytes>
using Bits =
    Choose<kBytes == 1, uint8, Choose<kBytes == 2, uint16, Choose<kBytes == 4, uint32, uint64>>>;

/// How a stored T is held in registers.
template <class T>
using Value = Choose<kIsHalf<T>, float, T>;

template <class T>
INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

INLINE constexpr int64 divide_up(int64 count, int64 divisor) {
  return (count + divisor - 1) / divisor;
}

/// A divisor that is known only at launch. Numbers below 2^31 are divided by a multiplication and a
/// shift, as Granlund and Montgomery do it.
template <class Count>
struct Divisor {
  uint64 value;
  uint32 multiplier;
  uint32 shift;

  friend INLINE Count operator/(Count number, const Divisor& divisor) {
    if constexpr (sizeof(Count) == 4) {
      return (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
    } else {
      return number / divisor.value;
    }
  }

  friend INLINE Count operator%(Count number, const Divisor& divisor) {
    return number - number / divisor * Count(divisor.value);
  }
};

/// Two floats, rounded to a half type, in one word.
template <class T>
INLINE uint32 encode_pair(float low, float high) {
  uint32 word;
  if constexpr (kSame<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
INLINE Bits<sizeof(T)> encode(Value<T> value) {
  if constexpr (kIsHalf<T>) {
    return encode_pair<T>(value, 0.0f);
  } else if constexpr (kSame<T, float>) {
    return __float_as_uint(value);
  } else if constexpr (kSame<T, double>) {
    return __double_as_longlong(value);
  } else {
    return value;
  }
}

template <class T>
INLINE Value<T> decode(Bits<sizeof(T)> bits) {
  if constexpr (kSame<T, float16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  } else if constexpr (kSame<T, bfloat16>) {
    return __uint_as_float(uint32(bits) << 16);
  } else if constexpr (kSame<T, float>) {
    return __uint_as_float(bits);
  } else if constexpr (kSame<T, double>) {
    return __longlong_as_double(bits);
  } else {
    return T(bits);
  }
}

template <class T, class From>
INLINE Value<T> cast(From value) {
  if constexpr (kIsHalf<T>) {
    return decode<T>(encode<T>(float(value)));
  } else if constexpr (kIsFloat<From> && !kIsFloat<T> && !kSame<T, bool>) {
    return value >= From(0x1p63) ? T(uint64(value)) : T(int64(value));
  } else {
    return T(value);
  }
}

/// The conversion instructions give one NaN for all, so a half NaN's bits are moved by hand.
template <class T, class From>
INLINE Value<T> bitcast(Value<From> value) {
  Bits<sizeof(T)> bits = encode<From>(value);
  if constexpr (kIsHalf<From>) {
    const uint32 wide = __float_as_uint(value);
    if (value != value) {
      bits = kSame<From, bfloat16> ? wide >> 16 : (wide >> 16 & 0xfc00) | (wide >> 13 & 0x3ff);
    }
  }
  if constexpr (kSame<T, float16>) {
    if ((bits & 0x7fff) > 0x7c00) {
      return __uint_as_float(uint32(bits & 0x8000) << 16 | 0x7f800000 | (bits & 0x3ff) << 13);
    }
  }
  return decode<T>(bits);
}

/// Neighbouring elements as they lie in memory, which move in accesses of up to 16 bytes.
template <class T, int kCount>
struct alignas(lesser<int>(sizeof(T) * kCount, 16)) Pack {
  static constexpr int kPerWord = sizeof(T) >= 4 ? 1 : lesser<int>(4 / sizeof(T), kCount);
  using Word = Bits<sizeof(T) * kPerWord>;

  Word words[kCount / kPerWord];

  INLINE Value<T> operator[](int lane) const {
    const Word word = words[lane / kPerWord];
    if constexpr (kSame<T, bfloat16> && kPerWord == 2) {
      return __uint_as_float(lane % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      return decode<T>(word >> (lane % kPerWord * 8 * sizeof(T)));
    }
  }
};

template <int kCount, class T>
INLINE Pack<T, kCount> load_pack(const T* source) {
  return *reinterpret_cast<const Pack<T, kCount>*>(source);
}

template <class T>
INLINE Value<T> load(const T* source) {
  return load_pack<1>(source)[0];
}

template <int kCount, class T>
INLINE void store_pack(T* target, const Value<T> (&values)[kCount]) {
  using Packed = Pack<T, kCount>;
  Packed pack = {};
  UNROLL for (int lane = 0; lane < kCount; ++lane) {
    auto& word = pack.words[lane / Packed::kPerWord];
    if constexpr (kIsHalf<T> && kCount > 1) {
      word = encode_pair<T>(values[lane & ~1], values[lane | 1]);
    } else {
      const typename Packed::Word bits = encode<T>(values[lane]);
      word |= bits << (lane % Packed::kPerWord * 8 * sizeof(T));
    }
  }
  *reinterpret_cast<Packed*>(target) = pack;
}

template <class T>
INLINE void store(T* target, Value<T> value) {
  const Value<T> values[1] = {value};
  store_pack(target, values);
}
