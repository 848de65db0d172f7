#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace envoi {

enum class DType : std::uint8_t {
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,
  Complex128,
};

/// The dtype as NumPy and PyTorch spell it, such as "float32".
std::string_view dtype_name(DType dtype);

/// Bytes in one element.
std::size_t dtype_size(DType dtype);

/// Where a pointer is valid.
enum class Space : std::uint8_t { Host, Cuda };

/// A view of an array. It keeps the memory alive only if `owner` is set.
struct Tensor {
  DType dtype = DType::Float32;
  std::vector<std::int64_t> shape;
  /// The element whose coordinates are all zero.
  void* data = nullptr;
  /// In elements, of either sign. Empty means dense and row-major.
  std::vector<std::int64_t> strides = {};
  Space space = Space::Host;
  std::shared_ptr<void> owner = nullptr;
  /// In Space::Cuda, which GPU holds the memory.
  int device_index = 0;
};

}  // namespace envoi
