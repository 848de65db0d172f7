#include <algorithm>

#include "ir/polynomial.h"

namespace envoi::ir {

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    stream << (axis == 0 ? "" : ", ") << shape[axis];
  }
  return stream << ']';
}

Size product(std::span<const Size> sizes) {
  Size result = 1;
  for (const Size& size : sizes) {
    result = result * size;
  }
  return result;
}

std::int64_t product(std::span<const std::int64_t> dims) {
  std::int64_t result = 1;
  for (const std::int64_t size : dims) {
    result = checked_multiply(result, size);
  }
  return result;
}

bool is_literal(const Shape& shape) {
  return std::ranges::all_of(shape, &Size::is_literal);
}

Dims to_dims(const Shape& shape) {
  Dims dims(shape.size());
  std::ranges::transform(shape, dims.begin(), &Size::value);
  return dims;
}

Dims evaluate(const Shape& shape, const Bindings& bindings) {
  Dims dims;
  dims.reserve(shape.size());
  for (const Size& size : shape) {
    dims.push_back(size.evaluate(bindings));
  }
  return dims;
}

Shape to_shape(std::span<const std::int64_t> dims) {
  return {dims.begin(), dims.end()};
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

Dims row_major_strides(std::span<const std::int64_t> dims) {
  Dims strides(dims.size(), 1);
  for (std::size_t axis = dims.size(); axis > 1; --axis) {
    strides[axis - 2] = checked_multiply(strides[axis - 1], dims[axis - 1]);
  }
  return strides;
}

}  // namespace envoi::ir
