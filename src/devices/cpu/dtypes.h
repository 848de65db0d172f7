#pragma once

#include <cstdint>

#include "envoi/tensor.h"

namespace envoi::cpu {

/// Calls `visitor` with a zero of the C++ type for `dtype`, which is an integer type or bool.
template <class Visitor>
auto visit_integer(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::Int8:
      return visitor(std::int8_t{});
    case DType::Int16:
      return visitor(std::int16_t{});
    case DType::Int32:
      return visitor(std::int32_t{});
    case DType::Int64:
      return visitor(std::int64_t{});
    case DType::UInt16:
      return visitor(std::uint16_t{});
    case DType::UInt32:
      return visitor(std::uint32_t{});
    case DType::UInt64:
      return visitor(std::uint64_t{});
    default:
      return visitor(std::uint8_t{});
  }
}

/// The same for any real dtype but the half types.
template <class Visitor>
auto visit_dtype(DType dtype, const Visitor& visitor) {
  if (dtype == DType::Float32) {
    return visitor(float{});
  }
  return dtype == DType::Float64 ? visitor(double{}) : visit_integer(dtype, visitor);
}

/// Reductions, scans and sorts have kernels only for these types, which hold all the others.
constexpr DType wide_type(DType dtype) {
  if (dtype == DType::Bool) {
    return DType::Float32;  // Its vectors have twice the lanes of int64's, and a minimum.
  }
  const bool stays = dtype == DType::Float32 || dtype == DType::Float64 || dtype == DType::UInt64;
  return stays ? dtype : DType::Int64;
}

template <class Visitor>
auto visit_wide(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::Float32:
      return visitor(float{});
    case DType::Float64:
      return visitor(double{});
    case DType::UInt64:
      return visitor(std::uint64_t{});
    default:
      return visitor(std::int64_t{});
  }
}

}  // namespace envoi::cpu
