#include "ir/dtype.h"

#include <array>

namespace envoi {
namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16",
     "bfloat16", "float32", "float64", "complex64", "complex128"});
constexpr auto kSizes = std::to_array<std::size_t>({1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16});

}  // namespace

std::span<const std::string_view> names(DType /*tag*/) {
  return kNames;
}

std::string_view dtype_name(DType dtype) {
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::size_t dtype_size(DType dtype) {
  return kSizes.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << dtype_name(dtype);
}

}  // namespace envoi

namespace envoi::ir {

DType signed_type(DType dtype) {
  switch (dtype_size(dtype)) {
    case 1:
      return DType::Int8;
    case 2:
      return DType::Int16;
    case 4:
      return DType::Int32;
    default:
      return DType::Int64;
  }
}

DType unsigned_type(DType dtype) {
  constexpr int kDistance = static_cast<int>(DType::UInt8) - static_cast<int>(DType::Int8);
  return static_cast<DType>(static_cast<int>(signed_type(dtype)) + kDistance);
}

}  // namespace envoi::ir
