#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <string_view>

#include "envoi/tensor.h"

namespace envoi {

std::ostream& operator<<(std::ostream& stream, DType dtype);

/// Every enum of the IR has an overload that lists its names in order. The printer, the Python
/// builder and the file format all go by these names.
std::span<const std::string_view> names(DType /*tag*/);

}  // namespace envoi

namespace envoi::ir {

constexpr bool is_signed_integer(DType dtype) {
  return dtype >= DType::Int8 && dtype <= DType::Int64;
}
constexpr bool is_unsigned_integer(DType dtype) {
  return dtype >= DType::UInt8 && dtype <= DType::UInt64;
}
constexpr bool is_integer(DType dtype) {
  return is_signed_integer(dtype) || is_unsigned_integer(dtype);
}
constexpr bool is_half(DType dtype) {
  return dtype == DType::Float16 || dtype == DType::BFloat16;
}
/// Real floating-point types only.
constexpr bool is_float(DType dtype) {
  return dtype >= DType::Float16 && dtype <= DType::Float64;
}
constexpr bool is_complex(DType dtype) {
  return dtype == DType::Complex64 || dtype == DType::Complex128;
}

/// The type in which arithmetic is done: float32 for half types, else the type itself.
constexpr DType compute_type(DType dtype) {
  return is_half(dtype) ? DType::Float32 : dtype;
}

/// The type of one part of a complex number, else the type itself.
constexpr DType real_type(DType dtype) {
  if (dtype == DType::Complex64) {
    return DType::Float32;
  }
  return dtype == DType::Complex128 ? DType::Float64 : dtype;
}

/// The signed or unsigned integer type as wide as a real `dtype`.
DType signed_type(DType dtype);
DType unsigned_type(DType dtype);

}  // namespace envoi::ir
