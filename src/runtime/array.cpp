#include "runtime/array.h"

#include <cstring>
#include <utility>
#include <vector>

namespace envoi::runtime {
namespace {

class HostBuffer : public Buffer {
 public:
  /// The memory is not cleared, since a copy is about to fill it.
  explicit HostBuffer(std::size_t bytes) : Buffer(::operator new(bytes), bytes, Space::Host) {}
  ~HostBuffer() override { ::operator delete(data()); }
};

void copy(Buffer& target, const Buffer& source, Device& device, Stream stream) {
  if (target.bytes() > 0) {
    device.copy(target, source, stream);
  }
}

BufferPtr on_host(const BufferPtr& buffer, Device& device, Stream stream,
                  std::size_t alignment = 1) {
  if (buffer->space() == Space::Host &&
      reinterpret_cast<std::uintptr_t>(buffer->data()) % alignment == 0) {
    return buffer;
  }
  auto result = std::make_shared<HostBuffer>(buffer->bytes());
  copy(*result, *buffer, device, stream);
  return result;
}

/// Spreads dense elements over the axes from `axis` on. Returns the end of what it read.
const std::byte* spread(std::byte* target, const std::byte* source, const passes::Layout& layout,
                        std::size_t axis, std::int64_t width) {
  if (axis == layout.dims.size()) {
    std::memcpy(target, source, width);
    return source + width;
  }
  for (std::int64_t step = 0; step < layout.dims[axis]; ++step) {
    source = spread(target + step * layout.strides[axis] * width, source, layout, axis + 1, width);
  }
  return source;
}

}  // namespace

Array describe(const Tensor& tensor) {
  ir::require(tensor.strides.empty() || tensor.strides.size() == tensor.shape.size(), "it has ",
              tensor.shape.size(), " axes and ", tensor.strides.size(), " strides");
  return {tensor.dtype, passes::Layout::of(tensor.shape, tensor.strides)};
}

Array borrow(const Tensor& tensor) {
  passes::Layout layout = describe(tensor).layout;
  const auto width = static_cast<std::int64_t>(dtype_size(tensor.dtype));
  const std::int64_t bytes = (ir::Size(layout.span()) * width).value();
  ir::require(bytes == 0 || tensor.data != nullptr, "its data is null");
  void* lowest = static_cast<std::byte*>(tensor.data) - layout.origin() * width;

  BufferPtr buffer = std::make_shared<Buffer>(lowest, bytes, tensor.space);
  const std::size_t alignment = dtype_size(ir::real_type(tensor.dtype));
  if (bytes > 0 && reinterpret_cast<std::uintptr_t>(lowest) % alignment != 0) {
    throw ir::GraphError(ir::text("its data is not aligned to ", alignment, " bytes"));
  }
  return {tensor.dtype, std::move(layout), std::move(buffer)};
}

Array to_device(Array array, Device& device, Stream stream) {
  if (array.buffer->space() != device.space()) {
    BufferPtr moved = device.allocate(array.buffer->bytes(), stream);
    copy(*moved, *array.buffer, device, stream);
    array.buffer = std::move(moved);
  }
  return array;
}

Tensor to_tensor(const Array& array, Space space, Device& device, Stream stream) {
  // A device aligns a complex number only as its parts, and torch reads it whole.
  BufferPtr buffer = space == Space::Host
                         ? on_host(array.buffer, device, stream, dtype_size(array.dtype))
                         : array.buffer;
  return {array.dtype,
          array.layout.dims,
          buffer->data(),
          {},
          space,
          buffer,
          space == Space::Cuda ? device.index() : 0};
}

void write_back(const Array& target, const Array& source, Device& device, Stream stream) {
  if (target.layout.is_dense()) {
    copy(*target.buffer, *source.buffer, device, stream);
    return;
  }
  const BufferPtr values = on_host(source.buffer, device, stream);
  const BufferPtr memory = on_host(target.buffer, device, stream);
  const auto width = static_cast<std::int64_t>(dtype_size(target.dtype));
  spread(static_cast<std::byte*>(memory->data()) + target.layout.origin() * width,
         static_cast<const std::byte*>(values->data()), target.layout, 0, width);
  if (memory != target.buffer) {
    copy(*target.buffer, *memory, device, stream);
  }
}

std::int64_t read_scalar(const Array& array, Device& device, Stream stream) {
  std::int64_t value = 0;
  std::memcpy(&value, on_host(array.buffer, device, stream)->data(), dtype_size(array.dtype));
  return value;
}

}  // namespace envoi::runtime
