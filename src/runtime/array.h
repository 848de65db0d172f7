#pragma once

#include "passes/specialize.h"
#include "runtime/device.h"

namespace envoi::runtime {

/// A value between plans. The buffer spans its elements, from the lowest address to the highest.
struct Array {
  DType dtype = DType::Float32;
  passes::Layout layout;
  BufferPtr buffer;
};

/// An array with no buffer. Throws GraphError for strides that do not go with the shape.
Array describe(const Tensor& tensor);

/// Refers to the caller's memory. Throws GraphError for a tensor that describes no valid memory.
Array borrow(const Tensor& tensor);

/// The same array in the device's space.
Array to_device(Array array, Device& device, Stream stream);

/// A dense array as a tensor in `space` that owns its memory.
Tensor to_tensor(const Array& array, Space space, Device& device, Stream stream);

/// Copies a dense array into one of the same type, with any strides and in either space.
void write_back(const Array& target, const Array& source, Device& device, Stream stream);

/// The value of a 0-d bool or int64.
std::int64_t read_scalar(const Array& array, Device& device, Stream stream);

}  // namespace envoi::runtime
