#include "devices/mlx/storage.h"

#include <mlx/memory.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "ir/text.h"

namespace envoi::mlx_device {
namespace {

mx::array allocate_array(std::size_t bytes, const mx::Shape& shape, mx::Dtype dtype) {
  try {
    // Metal has no buffers of length zero.
    mx::allocator::Data data = mx::allocator::malloc(std::max<std::size_t>(bytes, 1));
    if (data.buffer().ptr() != nullptr) {
      return mx::array(std::move(data), shape, dtype);
    }
  } catch (const std::runtime_error& error) {
    throw DeviceError(ir::text("mlx: ", error.what()));
  }
  throw DeviceError(ir::text("mlx: out of memory while allocating ", bytes, " bytes"));
}

mx::array without_memory(const mx::Shape& shape, mx::Dtype dtype) {
  return mx::array(mx::allocator::Data(mx::allocator::Buffer(nullptr), nullptr), shape, dtype);
}

}  // namespace

mx::Dtype to_mlx(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return mx::bool_;
    case DType::Int8:
      return mx::int8;
    case DType::Int16:
      return mx::int16;
    case DType::Int32:
      return mx::int32;
    case DType::Int64:
      return mx::int64;
    case DType::UInt8:
      return mx::uint8;
    case DType::UInt16:
      return mx::uint16;
    case DType::UInt32:
      return mx::uint32;
    case DType::UInt64:
      return mx::uint64;
    case DType::Float16:
      return mx::float16;
    case DType::BFloat16:
      return mx::bfloat16;
    case DType::Float32:
      return mx::float32;
    case DType::Float64:
      return mx::float64;
    default:
      throw UnsupportedError(ir::text("the mlx device has no ", dtype));
  }
}

int to_int(std::int64_t number) {
  if (!std::in_range<int>(number)) {
    throw UnsupportedError(ir::text("the mlx device takes sizes up to ",
                                    std::numeric_limits<int>::max(), ", but got ", number));
  }
  return static_cast<int>(number);
}

std::vector<int> to_ints(const ir::Dims& numbers) {
  std::vector<int> result(numbers.size());
  std::ranges::transform(numbers, result.begin(), to_int);
  return result;
}

mx::Shape to_mlx(const ir::Shape& shape) {
  mx::Shape result;
  for (const ir::Size& size : shape) {
    result.push_back(to_int(size.value()));
  }
  return result;
}

mx::array copy_to_mlx(const void* data, const mx::Shape& shape, mx::Dtype dtype) {
  std::size_t bytes = dtype.size();
  for (const int size : shape) {
    bytes *= size;
  }
  mx::array array = allocate_array(bytes, shape, dtype);
  if (bytes != 0) {
    std::memcpy(array.data<void>(), data, bytes);
  }
  return array;
}

void Completion::attach_to(const mx::array& x) const {
  if (event_.valid()) {
    x.attach_event(event_);
    x.set_status(mx::array::Status::evaluated);
  }
}

// libmlx exports an event's functions only through an array.

bool Completion::is_reached() const {
  const mx::array marker = without_memory({}, mx::uint8);
  attach_to(marker);
  return marker.is_available();
}

void Completion::wait() const try {
  mx::array marker = without_memory({}, mx::uint8);
  attach_to(marker);
  marker.wait();
} catch (const std::runtime_error& error) {
  throw DeviceError(ir::text("mlx: ", error.what()));
}

ArrayBuffer::ArrayBuffer(mx::array array, std::size_t bytes)
    : Buffer(nullptr, bytes, Space::Host), array_(std::move(array)), completion_(*array_) {}

std::shared_ptr<ArrayBuffer> ArrayBuffer::allocate(std::size_t bytes) {
  // The array only holds the memory, whose length may not fit in a shape.
  return std::make_shared<ArrayBuffer>(allocate_array(bytes, {}, mx::uint8), bytes);
}

const mx::array& ArrayBuffer::contents() const {
  if (!array_) {
    throw DeviceError("mlx: an earlier call failed while it updated the state; reset the model");
  }
  return *array_;
}

void* ArrayBuffer::data() const {
  mx::array array = contents();
  completion_.wait();
  try {
    return array.data<void>();
  } catch (const std::runtime_error& error) {
    throw DeviceError(ir::text("mlx: ", error.what()));
  }
}

mx::array ArrayBuffer::view(const mx::Shape& shape, mx::Dtype dtype) const {
  mx::array result = without_memory(shape, dtype);
  result.copy_shared_buffer(contents(), result.strides(), result.flags(), result.size());
  completion_.attach_to(result);
  return result;
}

mx::array ArrayBuffer::writable_view(const mx::Shape& shape, mx::Dtype dtype) const {
  const mx::array result = view(shape, dtype);
  // MLX counts the holders of this pointer, so the view gets one with a count of its own.
  auto& data = const_cast<std::shared_ptr<mx::allocator::Data>&>(result.data_shared_ptr());
  data = std::shared_ptr<mx::allocator::Data>(data.get(), [owner = data](mx::allocator::Data*) {});
  return result;
}

mx::array stored(const ir::WeightPtr& weight, WeightCache& cache) {
  const ir::Type& type = weight->type;
  return cache.find_or_make({{weight}}, [&] {
    return copy_to_mlx(weight->read().get(), to_mlx(type.shape), to_mlx(type.dtype));
  });
}

}  // namespace envoi::mlx_device
